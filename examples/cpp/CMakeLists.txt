cmake_minimum_required(VERSION 3.25)
project(layer LANGUAGES CXX)

find_package(ferrule 0.1 REQUIRED)
add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE ferrule::ferrule)
