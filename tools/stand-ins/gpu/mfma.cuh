// The matrix instructions of kernels/amdgcn.cuh.

#pragma once
