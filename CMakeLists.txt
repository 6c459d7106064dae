cmake_minimum_required(VERSION 3.18...3.31)
project(polyrail LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

set(POLYRAIL_BUILDS all CACHE STRING
    "The CPU builds to compile: all, those that are runnable on this host, or its best")
set(sources ${PROJECT_SOURCE_DIR}/polyrail/devices/cpu/csrc)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)
include(CheckCXXCompilerFlag)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(arm TRUE)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These passes hold loads in registers for so long that a tile's sums end up on the stack.
    add_compile_options(-fno-schedule-insns -fno-predictive-commoning)
  endif()
endif()

# The builds that this compiler can make, and the flags of each. builds.h knows the same names.
set(builds portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c -mprfchw)
  set(avx_vnni_flags ${avx2_flags} -mavxvnni)
  set(avx512bw_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(avx512_flags ${avx512bw_flags} -mavx512vnni)
  set(avx512_bf16_flags ${avx512_flags} -mavx512bf16)
  set(amx_bf16_flags ${avx512_bf16_flags} -mamx-tile -mamx-bf16 -mamx-int8)
  list(APPEND builds avx2 avx512bw avx512 avx512_bf16)
  check_cxx_compiler_flag("-mavxvnni -mamx-bf16" knows_newer_extensions)
  if(knows_newer_extensions)
    list(APPEND builds avx_vnni amx_bf16)
  endif()
elseif(arm)
  # Every such CPU has NEON, so the portable build uses that much.
  set(neon_dotprod_flags -march=armv8.2-a+dotprod)
  set(neon_bf16_flags -march=armv8.2-a+dotprod+bf16)
  list(APPEND builds neon_dotprod neon_bf16)
endif()

if(POLYRAIL_BUILDS MATCHES "^(runnable|best)$")
  try_run(status is_compiled ${PROJECT_BINARY_DIR}/builds ${sources}/builds_program.cpp
          RUN_OUTPUT_VARIABLE runnable)
  if(NOT is_compiled OR NOT status EQUAL 0)
    message(FATAL_ERROR "Cannot tell which builds this host runs. Set POLYRAIL_BUILDS to all.")
  endif()
  list(JOIN builds "|" known)
  list(FILTER runnable INCLUDE REGEX "^(${known})$")
  set(builds ${runnable})
  if(POLYRAIL_BUILDS STREQUAL "best")
    list(GET runnable 0 builds)
  endif()
elseif(NOT POLYRAIL_BUILDS STREQUAL "all")
  message(FATAL_ERROR "POLYRAIL_BUILDS is ${POLYRAIL_BUILDS}. Choose all, runnable or best.")
endif()

function(add_module module)
  nanobind_add_module(${module} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN polyrail${module} ${ARGN})
  install(TARGETS ${module} LIBRARY DESTINATION polyrail/devices/cpu)
endfunction()

add_module(_builds ${sources}/builds_module.cpp)

# Each instruction set is a module of its own, so the linker cannot mix their inline functions.
foreach(build IN LISTS builds)
  add_module(_${build} ${sources}/bind_products.cpp ${sources}/bind_attention.cpp
             ${sources}/bind_recurrent.cpp ${sources}/module.cpp ${sources}/team.cpp)
  target_compile_definitions(_${build} PRIVATE POLYRAIL_MODULE=_${build})
  target_compile_options(_${build} PRIVATE -O3 -ffp-contract=off -fno-math-errno ${${build}_flags})
  target_link_libraries(_${build} PRIVATE Threads::Threads)
endforeach()
