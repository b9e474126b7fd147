# ext/cuda, compiled as C++ against the emulation in place of the CUDA toolkit.
cmake_minimum_required(VERSION 3.20)
project(treadle_emulation LANGUAGES CXX)
find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

file(GLOB kernels CONFIGURE_DEPENDS ../../../ext/cuda/kernels/*.cu)
file(GLOB host CONFIGURE_DEPENDS ../../../ext/cuda/*.cpp)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS "-O1;-fsanitize=alignment,bounds,shift")
set_source_files_properties(threads.cpp PROPERTIES COMPILE_OPTIONS "-O3")
pybind11_add_module(_cuda NO_EXTRAS ${kernels} ${host} threads.cpp runtime.cpp)
target_include_directories(_cuda PRIVATE .)
target_compile_features(_cuda PRIVATE cxx_std_20)
target_compile_definitions(_cuda PRIVATE TREADLE_PTX_HEADER="instructions.h")
target_compile_options(_cuda PRIVATE -U_FORTIFY_SOURCE -ffp-contract=off -fno-strict-aliasing -fno-sanitize-recover=all
                                     -Wall -Wno-unknown-pragmas)
target_link_options(_cuda PRIVATE -fsanitize=undefined)
