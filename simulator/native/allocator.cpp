// A CPU allocator for torch that knows which memory a kernel may touch.
//
// Each block has a margin on both sides, so that an overrun cannot land in another tensor. A fresh
// block is poisoned, and a freed one is kept aside for a while, so that its use can be told.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <deque>
#include <map>

#include "machine.h"

namespace {

constexpr u64 MARGIN = 256;
constexpr u64 MOST_POISONED = 1 << 22;  // bytes of a block; a huge one must stay untouched
constexpr u64 MOST_KEPT = 1 << 24;      // bytes of all freed blocks

struct Block {
    u64 size;
    bool freed;
};

// Never destroyed, since tensors are still freed while the process exits.
std::mutex &mutex = *new std::mutex;
std::map<u64, Block> &blocks = *new std::map<u64, Block>;  // by address, without the margin
std::deque<u64> &kept = *new std::deque<u64>;
u64 kept_bytes;

void retire(u64 address) {
    kept.push_back(address);
    kept_bytes += blocks[address].size + 2 * MARGIN;
    for (; kept_bytes > MOST_KEPT; kept.pop_front()) {
        kept_bytes -= blocks.extract(kept.front()).mapped().size + 2 * MARGIN;
        c10::free_cpu(reinterpret_cast<void *>(kept.front() - MARGIN));
    }
}

void release(void *data) {
    if (!data) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    std::lock_guard lock(mutex);
    blocks.at(u64(data)).freed = true;
    retire(u64(data));
}

struct Allocator final : c10::Allocator {
    c10::DataPtr allocate(size_t size) override {
        u8 *data = nullptr;
        if (size) {
            data = static_cast<u8 *>(c10::alloc_cpu(size + 2 * MARGIN)) + MARGIN;
            if (size <= MOST_POISONED) std::memset(data, 0xA5, size);
            c10::profiledCPUMemoryReporter().New(data, size);
            std::lock_guard lock(mutex);
            blocks[u64(data)] = {size, false};
        }
        return {data, data, release, c10::DeviceType::CPU};
    }
    c10::DeleterFnPtr raw_deleter() const override { return release; }
    void copy_data(void *to, const void *from, size_t size) const override {
        default_copy_data(to, from, size);
    }
};

// The block that holds `address`, margins included.
std::map<u64, Block>::iterator block_at(u64 address) {
    auto block = blocks.upper_bound(address + MARGIN);
    if (block == blocks.begin()) return blocks.end();
    --block;
    return address < block->first + block->second.size + MARGIN ? block : blocks.end();
}

// The readable mapping that holds `address`, joined with like neighbours; empty if there is none.
Region mapping_at(u64 address) {
    Region joined = {};
    u64 start, end;
    char rights[5];
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fscanf(maps, "%" SCNx64 "-%" SCNx64 " %4s%*[^\n]", &start, &end, rights) == 3) {
        int writable = rights[1] == 'w';
        if (rights[0] != 'r') continue;
        if (start == joined.end && writable == joined.writable) joined.end = end;
        else if (start > address) break;
        else joined = {start, end, writable};
    }
    fclose(maps);
    return address < joined.end ? joined : Region{};
}

}  // namespace

extern "C" {

void track_allocations(bool on) {
    static c10::Allocator *ours = [] {
        auto unlock = [] { mutex.unlock(); };
        pthread_atfork([] { mutex.lock(); }, unlock, unlock);
        return new Allocator;
    }();
    c10::SetCPUAllocator(on ? ours : c10::GetDefaultCPUAllocator());
}

// A launch may touch the live blocks that its parameters point into. For memory that torch did not
// allocate, such as a NumPy array or a mapped file, only the bounds of its mapping are known.
Fault find_region(u64 address, const u64 *pointers, u64 count, Region *region) {
    std::lock_guard lock(mutex);
    auto any_pointer = [&](auto test) { return std::any_of(pointers, pointers + count, test); };
    if (auto found = block_at(address); found != blocks.end()) {
        u64 start = found->first, end = start + found->second.size;
        if (found->second.freed) return FREED;
        *region = {start, end, true};
        bool given = any_pointer([&](u64 p) { return start - MARGIN <= p && p < end + MARGIN; });
        return given && start <= address && address < end ? NONE : OUTSIDE;
    }
    Region mapping = mapping_at(address);
    auto next = blocks.upper_bound(address);
    if (next != blocks.end()) mapping.end = std::min(mapping.end, next->first - MARGIN);
    if (next != blocks.begin()) {
        auto &[start, block] = *std::prev(next);
        mapping.start = std::max(mapping.start, start + block.size + MARGIN);
    }
    *region = mapping;
    return any_pointer([&](u64 p) { return mapping.start <= p && p < mapping.end; }) ? NONE : OUTSIDE;
}
}
