// Snapshots, history and trace trackers in PyTorch's types. What is kept, and when, is decided in glue/history.pyx.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <mutex>
#include <string>
#include <type_traits>
#include <vector>

#include "filters.h"
#include "hooks.h"

namespace gpualloc::history {

namespace caching = c10::cuda::CUDACachingAllocator;
using caching::TraceEntry;
using Stack = std::shared_ptr<c10::GatheredContext>;
using Annotation = std::vector<std::pair<std::string, std::string>>;

static_assert(+ALLOC == +TraceEntry::ALLOC && +FREE_REQUESTED == +TraceEntry::FREE_REQUESTED &&
              +FREE_COMPLETED == +TraceEntry::FREE_COMPLETED && +SEGMENT_MAP == +TraceEntry::SEGMENT_MAP &&
              +SEGMENT_UNMAP == +TraceEntry::SEGMENT_UNMAP && +SNAPSHOT == +TraceEntry::SNAPSHOT &&
              +OOM == +TraceEntry::OOM && +OF_EVERYTHING == static_cast<int>(caching::RecordContext::ALL));

struct Note {
    Stack stack;
    std::string compile_context, user_metadata;
    Annotation annotation;
};

struct Labels {  // what a thread has asked to have on its events
    std::vector<std::string> compile_contexts;
    std::string user_metadata;
};

// A thread frees tensors even after its own destructors have run, so it can be left without labels.
inline thread_local Labels* labels = nullptr;

inline Labels& own_labels() {
    thread_local struct Owner : Labels {
        Owner() { labels = this; }
        ~Owner() { labels = nullptr; }
    } owner;
    return owner;
}

inline std::atomic<bool> is_on{false};
inline std::atomic<caching::CreateContextFn> gather_stack{nullptr};

// Only ever added to, so that it is read without a lock.
struct Tracker {
    caching::AllocatorTraceTracker call;
    Tracker* older;
};
inline std::atomic<Tracker*> newest_tracker{nullptr};

inline void tell_trackers(const TraceEntry& entry) {
    for (Tracker* tracker = newest_tracker; tracker; tracker = tracker->older) {
        try {
            tracker->call(entry);
        } catch (const std::exception& error) {
            fprintf(stderr, "gpualloc: an allocator trace tracker failed: %s\n", error.what());
        }
    }
}

// Later releases add a pool id, then a compile context, then the user's metadata.
template <class Entry = TraceEntry>
Entry entry_of(const Event& event) {
    static const Note& blank = *new Note;
    const Note& note = event.note ? *static_cast<Note*>(event.note) : blank;
    auto make = [&](auto... rest) -> decltype(Entry(Entry::ALLOC, 0, 0, 0, nullptr, rest...)) {
        return Entry(static_cast<typename Entry::Action>(event.action), static_cast<c10::DeviceIndex>(event.device),
                     event.address, event.nbytes, static_cast<cudaStream_t>(event.stream), rest...);
    };
    auto pool = pool_of(event.space);
    auto time = c10::getApproximateTime();
    auto stack = event.shows_stack ? note.stack : nullptr;
    std::string context = note.compile_context.empty() ? "N/A" : note.compile_context;
    auto first_that_fits = [&](auto try_with) {
        using Make = decltype(try_with);
        using Pool = decltype(pool);
        using Time = decltype(time);
        if constexpr (std::is_invocable_v<Make, Pool, Time, Stack, std::string, std::string>) {
            return try_with(pool, time, stack, context, note.user_metadata);
        } else if constexpr (std::is_invocable_v<Make, Pool, Time, Stack, std::string>) {
            return try_with(pool, time, stack, context);
        } else if constexpr (std::is_invocable_v<Make, Pool, Time, Stack>) {
            return try_with(pool, time, stack);
        } else {
            return try_with(time, stack);
        }
    };
    return first_that_fits(make);
}

// Nothing may be thrown through the hooks, which hold a lock and may be inside a tensor's destructor.
inline const Witness witness{
    [](bool with_stack) -> void* {
        auto* note = new Note;
        try {
            if (auto gather = gather_stack.load(); with_stack && gather) note->stack = gather();
        } catch (const std::exception&) {  // the event is still worth having without its stack
        }
        if (labels) {
            if (!labels->compile_contexts.empty()) note->compile_context = labels->compile_contexts.back();
            note->user_metadata = labels->user_metadata;
        }
        return note;
    },
    [](void* note) { delete static_cast<Note*>(note); },
    [](const Event* event) { tell_trackers(entry_of(*event)); },
};

inline void add_tracker(caching::AllocatorTraceTracker call) {
    auto* tracker = new Tracker{std::move(call), newest_tracker};
    while (!newest_tracker.compare_exchange_weak(tracker->older, tracker)) {
    }
    ga_torch_start_tracking(&witness);
}

// The defaults stand in for parameters that older releases lack.
inline void record(bool enabled, caching::CreateContextFn gather, size_t most_events,
                   caching::RecordContext when, bool clears = false, const std::vector<std::string>& skipped = {}) {
    static const std::vector<std::string> names = {"alloc", "free_requested", "free_completed", "segment_alloc",
        "segment_free", "segment_map", "segment_unmap", "snapshot", "oom", "annotate"};  // in the order of Action
    HistorySettings settings{enabled, clears, static_cast<Stacks>(when), most_events, 0};
    for (const std::string& name : skipped) {
        auto found = std::find(names.begin(), names.end(), name);
        TORCH_CHECK(found != names.end(), "gpualloc cannot skip the unknown action '", name, "'");
        settings.skipped |= 1u << (found - names.begin());
    }
    gather_stack = gather;
    ga_torch_record_history(&witness, settings);
    is_on = enabled;
}

inline void annotate_block(const void* ptr, const std::string& text) {
    if (!is_on) return;
    auto* note = static_cast<Note*>(witness.take_note(true));
    note->user_metadata = text;
    ga_torch_annotate_block(const_cast<void*>(ptr), note);
}

inline Stack stack_of_block(const void* inside) {
    Stack stack;
    ga_torch_show_note(inside, &stack, [](void* self, void* note) {
        *static_cast<Stack*>(self) = static_cast<Note*>(note)->stack;
    });
    return stack;
}

inline void add_piece(void* self, const Piece* piece) {
    auto& segments = static_cast<caching::SnapshotInfo*>(self)->segments;
    if (piece->starts_segment) {
        auto& segment = segments.emplace_back();
        segment.device = static_cast<c10::DeviceIndex>(piece->device);
        segment.address = piece->address;
        segment.stream = static_cast<cudaStream_t>(piece->stream);
        segment.is_expandable = true;
        segment.owner_private_pool_id = pool_of(piece->space);
    }
    auto& segment = segments.back();
    auto& block = segment.blocks.emplace_back();
    block.size = piece->size;
    block.requested_size = piece->requested;
    block.allocated = block.active = piece->requested != 0;
    if (piece->note) block.context_when_allocated = static_cast<Note*>(piece->note)->stack;
    segment.total_size += block.size;
    segment.requested_size += block.requested_size;
    segment.active_size = segment.allocated_size += block.allocated ? block.size : 0;
    segment.is_large = segment.total_size > (2 << 20);  // the size of PyTorch's small segments
}

inline void add_event(void* self, const Event* event) {
    auto& snapshot = *static_cast<caching::SnapshotInfo*>(self);
    if (event->action == ANNOTATION) {
        auto& entry = snapshot.external_annotations.emplace_back(static_cast<c10::DeviceIndex>(event->device), 0);
        for (auto& [name, value] : static_cast<Note*>(event->note)->annotation) entry.recordUserMetadata(name, value);
        entry.time_.t_ = event->microseconds;
    } else {
        auto& traces = snapshot.device_traces;
        traces.resize(std::max<size_t>(traces.size(), event->device + 1));
        traces[event->device].emplace_back(entry_of(*event)).time_.t_ = event->microseconds;
    }
}

inline Outcome take_snapshot(caching::SnapshotInfo& snapshot, PoolId pool = {0, 0},
                             bool with_events = true) {
    if (with_events) snapshot.device_traces.resize(c10::cuda::device_count());
    snapshot.config_metadata.max_split_size = SIZE_MAX;
    snapshot.config_metadata.expandable_segments = true;
    return ga_torch_snapshot(space_of(pool), with_events, {&snapshot, add_piece, add_event});
}

}  // namespace gpualloc::history
