cmake_minimum_required(VERSION 3.25.2) # earlier ones give nvcc C++17 when asked for C++20
project(treadle LANGUAGES CXX)

add_subdirectory(ext/cpu)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_cpu NO_EXTRAS ext/module.cpp)
target_link_libraries(_cpu PRIVATE treadle_cpu)

# The GPU's module takes a minute, so it is built only where there are a driver and an nvcc. TREADLE_CUDA=ON
# builds it with no driver, and fails with no nvcc; OFF leaves it out.
set(cuda "$ENV{TREADLE_CUDA}")
if(cuda STREQUAL "")
    find_program(driver nvidia-smi PATHS /usr/lib/wsl/lib /usr/local/nvidia/bin NO_CACHE)
    if(driver)
        set(cuda AUTO)
    endif()
endif()
if(cuda)
    set(CMAKE_CUDA_ARCHITECTURES "$ENV{CUDAARCHS}")
    if(NOT CMAKE_CUDA_ARCHITECTURES)
        set(CMAKE_CUDA_ARCHITECTURES 80-real 90a-real 90-virtual) # later GPUs compile the last when they first run it
    endif()
    set(ENV{PATH} "$ENV{PATH}:/usr/local/cuda/bin")
    include(CheckLanguage)
    if(NOT CMAKE_CUDA_COMPILER)
        unset(CMAKE_CUDA_COMPILER CACHE) # it may have been installed since the last build
    endif()
    check_language(CUDA)
    if(CMAKE_CUDA_COMPILER)
        enable_language(CUDA)
    endif()
    if(CMAKE_CUDA_COMPILER AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12.4)
        add_subdirectory(ext/cuda)
    elseif(NOT cuda STREQUAL AUTO)
        message(FATAL_ERROR "TREADLE_CUDA is ${cuda}, but there is no working nvcc of version 12.4 or later")
    endif()
endif()

install(TARGETS _cpu DESTINATION treadle)
install(DIRECTORY prompts DESTINATION treadle FILES_MATCHING PATTERN "*.jsonl")
