// All the kernels, for the instruction set whose header from simd/ was included first.
#pragma once

#include "cpu/attend/attend.h"
#include "cpu/attend/mass.h"
#include "cpu/attend/merge.h"
#include "cpu/linear.h"
#include "cpu/select/select.h"
#include "cpu/storage.h"

namespace kvstore::cpu {
namespace {

constexpr Kernels kKernels{update, get, attend, mass, select, anchors, merge, summarize, linear};

}  // namespace
}  // namespace kvstore::cpu
