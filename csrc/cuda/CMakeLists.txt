# nvcc is run as a command rather than as a CMake language, for two reasons. A failure must leave
# the CPU libraries intact, and one pass of its slow front end can serve several architectures.
set(JACOBICONV_CUDA AUTO CACHE STRING "Build the CUDA library: AUTO (if possible), ON or OFF")
set(JACOBICONV_CUDA_ARCHITECTURES "" CACHE STRING "The architectures to generate SASS for")
find_program(JACOBICONV_NVCC NAMES $ENV{CUDACXX} nvcc
  HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)

set(name libjacobiconv_cuda.so)
# A library from older sources must not outlive a build that does not replace it.
install(CODE "file(REMOVE \"\${CMAKE_INSTALL_PREFIX}/${name}\")")

if(NOT JACOBICONV_NVCC AND JACOBICONV_CUDA STREQUAL "ON")
  message(FATAL_ERROR "JACOBICONV_CUDA is ON but there is no nvcc. Name one in CUDACXX.")
elseif(NOT JACOBICONV_NVCC OR NOT JACOBICONV_CUDA)
  message(STATUS "Not building the CUDA library; CUDA tensors will use Triton")
  return()
endif()

string(REPLACE "," ";" architectures "${JACOBICONV_CUDA_ARCHITECTURES}")
if(NOT architectures)
  set(architectures 75 80 90)
  execute_process(COMMAND ${JACOBICONV_NVCC} --list-gpu-code OUTPUT_VARIABLE supported ERROR_QUIET)
  if(supported MATCHES "sm_120")  # from CUDA 12.8
    list(APPEND architectures 100 120)
  endif()
endif()
list(SORT architectures COMPARE NATURAL)

set(library ${CMAKE_CURRENT_BINARY_DIR}/${name})
set(fallback "")
if(NOT JACOBICONV_CUDA STREQUAL "ON")
  set(fallback || ${CMAKE_COMMAND} -E echo
    "warning: nvcc could not build the CUDA library, so CUDA tensors will use Triton")
endif()
file(GLOB headers CONFIGURE_DEPENDS *.cuh *.h ../*.h)

# The PTX of the oldest architecture serves all later ones, and is embedded for the driver to
# compile on those that are not listed.
function(add_cuda_object stem oldest)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${stem}.o)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${stem}.cu)
  string(JOIN ",sm_" codes ${oldest} ${ARGN})
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${CMAKE_COMMAND} -E rm -f ${object}
    COMMAND ${JACOBICONV_NVCC} -std=c++17 -O3 -c --threads=0
      -gencode=arch=compute_${oldest},code=[sm_${codes},compute_${oldest}]
      -Xptxas=-warn-spills -Xfatbin=-compress-all -Xcompiler=-fPIC,-fvisibility=hidden
      -I${CMAKE_CURRENT_SOURCE_DIR}/.. ${source} -o ${object} ${fallback}
    DEPENDS ${source} ${headers}
    COMMENT "Compiling ${stem}.cu"
    VERBATIM)
  set(objects ${objects} ${object} PARENT_SCOPE)
endfunction()

set(cluster_architectures ${architectures})
list(FILTER cluster_architectures INCLUDE REGEX "^(9.|...)$")
if(NOT cluster_architectures)
  set(cluster_architectures ${architectures})  # Its kernels are then empty, and are never launched.
endif()
add_cuda_object(launch ${architectures})
add_cuda_object(prepare ${architectures})
add_cuda_object(expansion ${architectures})
add_cuda_object(cluster ${cluster_architectures})
add_custom_command(
  OUTPUT ${library}
  COMMAND ${CMAKE_COMMAND} -E rm -f ${library}
  COMMAND ${JACOBICONV_NVCC} -shared -cudart=static --no-device-link -Xlinker=--exclude-libs=ALL
    ${objects} -o ${library} ${fallback}
  DEPENDS ${objects}
  COMMENT "Linking the CUDA library"
  VERBATIM)
add_custom_target(jacobiconv_cuda ALL DEPENDS ${library})
install(PROGRAMS ${library} DESTINATION . OPTIONAL)
