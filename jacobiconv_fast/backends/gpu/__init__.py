"""What the CUDA and Triton back ends share."""
