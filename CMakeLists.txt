cmake_minimum_required(VERSION 3.20)
project(treadle LANGUAGES CXX)

add_subdirectory(ext/cpu)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
pybind11_add_module(_cpu NO_EXTRAS ext/module.cpp)
target_link_libraries(_cpu PRIVATE treadle_cpu)

install(TARGETS _cpu DESTINATION treadle)
install(DIRECTORY prompts DESTINATION treadle FILES_MATCHING PATTERN "*.jsonl")
