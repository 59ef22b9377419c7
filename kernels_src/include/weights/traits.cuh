// Every trait of a packed weight. weights/packing.cuh says what one has.
#pragma once
#include "weights/fp4.cuh"
#include "weights/fp8.cuh"
#include "weights/int4.cuh"
#include "weights/mxfp8.cuh"
