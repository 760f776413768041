// All the kernels, for the instruction set whose header from simd/ was included first.
#pragma once

#include "cpu/attend.h"
#include "cpu/mass.h"
#include "cpu/merge.h"
#include "cpu/select.h"
#include "cpu/storage.h"

namespace kvstore::cpu {
namespace {

constexpr Kernels kKernels{update, get, attend, mass, select, anchors, merge, summarize};

}  // namespace
}  // namespace kvstore::cpu
