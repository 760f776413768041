// Checks the lengths, ids and positions inside tensors, before a kernel reads or writes through them.
#pragma once

#include "core/params.h"

namespace kvstore::cpu {

void check_contents(const UpdateParams& params);
void check_contents(const GetParams& params);
void check_contents(const AttendParams& params);
void check_contents(const MassParams& params);
void check_contents(const SelectParams& params);
void check_contents(const AnchorParams& params);
void check_contents(const SummarizeParams& params);
inline void check_contents(const MergeParams& /*params*/) {}
inline void check_contents(const LinearParams& /*params*/) {}

}  // namespace kvstore::cpu
