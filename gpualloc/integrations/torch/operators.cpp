// Keeps, for each thread, the names of the operators and the autograd node that PyTorch is running on it.

#include <ATen/record_function.h>

#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr std::string_view NODE_PREFIX = "autograd::engine::evaluate_function: ";
constexpr size_t DEEPEST = 64;  // a range that is ended on another thread would otherwise stay for ever

struct Running {
    std::string names;  // a name a line. Copied, since a range that Python opened may be gone before it ends here
    std::vector<std::pair<const at::RecordFunction*, size_t>> starts;
};

thread_local Running running;
at::CallbackHandle handle = 0;

std::unique_ptr<at::ObserverContext> begin(const at::RecordFunction& function) {
    Running& here = running;
    if (function.isAsync() || here.starts.size() == DEEPEST) return nullptr;
    here.starts.emplace_back(&function, here.names.size());
    std::string_view name = function.name();
    if (name.substr(0, NODE_PREFIX.size()) == NODE_PREFIX) {
        size_t scope = name.rfind("torch::autograd::", NODE_PREFIX.size());
        name.remove_prefix(scope == name.npos ? NODE_PREFIX.size() : scope + sizeof("torch::autograd::") - 1);
        here.names.append(name).append(" (backward pass)\n");
    } else {
        here.names.append(name).push_back('\n');
    }
    return nullptr;
}

void end(const at::RecordFunction& function, at::ObserverContext*) {
    Running& here = running;
    for (size_t depth = here.starts.size(); depth-- > 0;) {
        if (here.starts[depth].first == &function) {
            here.names.resize(here.starts[depth].second);
            here.starts.resize(depth);
            return;
        }
    }
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* gpualloc_running_operators() { return running.names.c_str(); }

// Called with the GIL, which keeps two calls apart. While it is off, an operator costs nothing more.
extern "C" void gpualloc_watch_operators(bool on) {
    if (on && !handle) {
        handle = at::addGlobalCallback(at::RecordFunctionCallback(begin, end).scopes({at::RecordScope::FUNCTION}));
    } else if (!on && handle) {
        at::removeCallback(handle);
        handle = 0;
    }
}

#pragma GCC visibility pop
