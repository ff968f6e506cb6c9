# One library for each instruction set; _native/cpu_library.py loads the widest that the CPU
# supports. In a single library the linker could give every caller the AVX-512 copy of an inline
# function.
function(add_cpu_library isa)
  set(target jacobiconv_cpu_${isa})
  add_library(${target} SHARED block_linear.cpp communities.cpp direct.cpp dropout.cpp edges.cpp
    entry_gradients.cpp expansion.cpp features.cpp iteration.cpp lanczos.cpp layout.cpp linear.cpp
    normalize.cpp pagerank.cpp pairs.cpp run.cpp scan.cpp)
  target_include_directories(${target} PRIVATE ..)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wno-psabi -ffp-contract=fast -fopenmp-simd ${ARGN})
  install(TARGETS ${target} LIBRARY DESTINATION .)
endfunction()

add_cpu_library(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_library(avx2 -mavx2 -mfma -mprfchw)
  add_cpu_library(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mprfchw)
endif()
