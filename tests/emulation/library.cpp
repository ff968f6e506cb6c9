// The whole CUDA library as one translation unit.
#include "cuda/cluster.cu"
#include "cuda/expansion.cu"
#include "cuda/launch.cu"
#include "cuda/prepare.cu"
