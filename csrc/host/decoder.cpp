#include "decoder.h"

#include <cstdarg>
#include <cstdio>
#include <initializer_list>

namespace sdmacoll {
namespace {

u64 joined(const u32* words) { return words[0] | u64{words[1]} << 32; }

// The length of the packet that starts with `header`.
u32 length_of(u32 header) {
  if ((header & ~(0x3FFFu << 16)) == kOpNop) return 1 + (header >> 16);
  switch (header) {
    case kOpCopy:
      return 7;
    case kOpFence:
      return 4;
    case kPollAtLeastHeader:
      return 6;
    case kAtomicAdd64Header:
      return 8;
    case kFillWordsHeader:
      return 5;
    case kTimestampHeader:
      return 3;
  }
  reject("header %08X has an unknown opcode or reserved bits set", header);
}

void require_zero(const u32* words, u32 first, u32 end) {
  for (u32 i = first; i < end; ++i) {
    if (words[i]) reject("reserved word %u of packet %08X is %08X", i, words[0], words[i]);
  }
}

u64 aligned_target(const u32* words, u64 alignment) {
  const u64 target = joined(words + 1);
  if (target % alignment) {
    reject("packet %08X has a misaligned target %llX (needs %llu)", words[0], target, alignment);
  }
  return target;
}

u64 byte_count(u32 field) {
  if (field >= kMaxCopyBytes) reject("count %llu is above the limit", u64{field} + 1);
  return u64{field} + 1;
}

}  // namespace

void reject(const char* format, ...) {
  char message[200];
  va_list values;
  va_start(values, format);
  std::vsnprintf(message, sizeof message, format, values);
  va_end(values);
  throw Rejected(message);
}

Command decode(const u32* words, u64 published, u64 contiguous) {
  Command command{};
  command.op = static_cast<Opcode>(words[0] & 0xFF);
  command.words = length_of(words[0]);
  if (command.words > contiguous) reject("packet %08X crosses the end of the ring", words[0]);
  if (command.words > published) reject("the doorbell cuts packet %08X", words[0]);

  switch (command.op) {
    case kOpNop:
      require_zero(words, 1, command.words);
      break;
    case kOpCopy:
      require_zero(words, 2, 3);
      command.bytes = byte_count(words[1]);
      command.source = joined(words + 3);
      command.target = joined(words + 5);
      if (command.source - command.target < command.bytes ||
          command.target - command.source < command.bytes) {
        reject("the source and target of a copy overlap");
      }
      break;
    case kOpAtomic:
      require_zero(words, 5, 8);
      command.target = aligned_target(words, command.bytes = 8);
      command.value = joined(words + 3);
      break;
    case kOpPoll:
      if (words[5] != kPollForEver) reject("a poll has a retry limit, whose effect is unknown");
      command.mask = words[4];
      [[fallthrough]];
    case kOpFence:
      command.target = aligned_target(words, command.bytes = 4);
      command.value = words[3];
      break;
    case kOpFill:
      command.target = aligned_target(words, 4);
      command.value = words[3];
      command.bytes = byte_count(words[4]);
      if (command.bytes % 4) reject("a word fill has a misaligned length %llu", command.bytes);
      break;
    case kOpTimestamp:
      command.target = aligned_target(words, 32);
      command.bytes = 8;
      break;
  }
  for (const u64 start : {command.source, command.target}) {
    if (command.bytes && start + (command.bytes - 1) < start) {
      reject("%llu bytes at %llX cross the end of the address space", command.bytes, start);
    }
  }
  return command;
}

}  // namespace sdmacoll
