cmake_minimum_required(VERSION 3.18...3.31)
project(polyrail LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(Threads REQUIRED)
find_package(nanobind CONFIG REQUIRED)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(arm TRUE)
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # These passes hold loads in registers for so long that a tile's sums end up on the stack.
    add_compile_options(-fno-schedule-insns -fno-predictive-commoning)
  endif()
endif()

# Each instruction set is a module of its own, so the linker cannot mix their inline functions.
function(add_cpu_build build)
  set(module _${build})
  nanobind_add_module(${module} NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN polyrail_${build}
                      polyrail/devices/cpu/csrc/module.cpp)
  target_compile_definitions(${module} PRIVATE POLYRAIL_MODULE=${module})
  target_compile_options(${module} PRIVATE -O3 -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(${module} PRIVATE Threads::Threads)
  install(TARGETS ${module} LIBRARY DESTINATION polyrail/devices/cpu)
endfunction()

add_cpu_build(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2 -mavx2 -mfma -mf16c -mprfchw)
  set(avx512 ${avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_cpu_build(avx2 ${avx2})
  add_cpu_build(avx512 ${avx512})
  add_cpu_build(avx512_bf16 ${avx512} -mavx512bf16)
  include(CheckCXXCompilerFlag)
  check_cxx_compiler_flag(-mamx-bf16 knows_amx)
  if(knows_amx)
    add_cpu_build(amx_bf16 ${avx512} -mavx512bf16 -mamx-tile -mamx-bf16)
  endif()
elseif(arm)
  # Every such CPU has NEON, so the portable build uses that much.
  add_cpu_build(neon_dotprod -march=armv8.2-a+dotprod)
  add_cpu_build(neon_bf16 -march=armv8.2-a+dotprod+bf16)
endif()
