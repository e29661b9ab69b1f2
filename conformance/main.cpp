// Runs every case on every back end and variant that is present, or on those that are named.
#include <algorithm>
#include <cstdio>
#include <exception>
#include <span>

#include "base/json.h"
#include "conformance/fixture.h"
#include "ferrule/backends.h"

namespace ferrule::conformance {
namespace {

constexpr char kUsage[] =
    "usage: ferrule-conformance [--backend NAME[:VARIANT]]... [--device INDEX] [--filter TEXT]... [--kernel TEXT] "
    "[--seed N] [--json]";

struct Options {
  std::vector<std::string> backends;
  int device = 0;
  std::vector<std::string> filters;
  std::string kernel;  // Each case must run a kernel with this in its name.
  uint64_t seed = 1;
  bool json = false;
};

struct Target {
  std::string backend;
  Device device;
};

Options parse(std::span<char*> words) {
  Options options;
  for (size_t i = 1; i < words.size(); ++i) {
    const std::string flag = words[i];
    if (flag == "--json") {
      options.json = true;
      continue;
    }
    expect(++i < words.size(), kUsage);
    const std::string value = words[i];
    const bool is_number =
        !value.empty() && value.size() < 10 && value.find_first_not_of("0123456789") == std::string::npos;
    if (flag == "--backend") {
      options.backends.push_back(value);
    } else if (flag == "--filter") {
      options.filters.push_back(value);
    } else if (flag == "--kernel") {
      options.kernel = value;
    } else if (flag == "--device" && is_number) {
      options.device = std::stoi(value);
    } else {
      expect(flag == "--seed" && is_number, kUsage);
      options.seed = std::stoull(value);
    }
  }
  return options;
}

// A back end that was asked for by name must be there.
std::vector<Target> find_targets(const Options& options) {
  std::vector<Target> targets;
  const auto add = [&](const BackendInfo& info, const std::string& wanted) {
    for (const std::string& variant : info.variants) {
      const std::string name = text(info.name, ":", variant);
      const int index = info.device_type == DeviceType::kCpu ? 0 : options.device;
      if (wanted == info.name || wanted == name) targets.push_back({name, {info.device_type, index}});
    }
  };
  if (options.backends.empty()) {
    for (const BackendInfo& info : backends()) add(info, info.name);
  }
  for (const std::string& wanted : options.backends) {
    const BackendInfo info = backend_info(wanted.substr(0, wanted.find(':')));
    const size_t before = targets.size();
    add(info, wanted);
    expect(targets.size() > before, wanted,
           " cannot run: ", info.problem.empty() ? "no such variant here" : info.problem);
  }
  return targets;
}

// The Ascend back end has only the norms.
bool applies(const Case& test, const Target& target) {
  return target.device.type != DeviceType::kNpu ||
         std::string_view(test.name).find("_norm: ") != std::string_view::npos;
}

struct Outcome {
  std::string failure;  // Or nothing.
  int64_t calls;        // Of the kernels that the options name.
};

Outcome run_case(const Case& test, const Target& target, const Options& options) {
  Fixture fixture(target.backend, target.device, options.seed);
  try {
    test.run(fixture);
    const int64_t calls = fixture.calls_of(options.kernel);
    expect(options.kernel.empty() || calls > 0, "no call ran as ", options.kernel);
    return {{}, calls};
  } catch (const std::exception& failure) {
    return {text(fixture.attempt_description(), " [", fixture.kernel(), "]: ", failure.what()), 0};
  }
}

std::vector<const Case*> find_cases(const std::vector<std::string>& filters) {
  const auto matches = [](const Case* test, const std::string& filter) {
    return std::string_view(test->name).find(filter) != std::string_view::npos;
  };
  std::vector<const Case*> cases;
  for (const Case* test = Case::first(); test != nullptr; test = test->next) {
    if (filters.empty() || std::ranges::any_of(filters, [&](const std::string& each) { return matches(test, each); }))
      cases.push_back(test);
  }
  for (const std::string& filter : filters)
    expect(std::ranges::any_of(cases, [&](const Case* test) { return matches(test, filter); }), "no case matches '",
           filter, "'");
  return cases;
}

// Flushed, so that a crash shows where it happened.
void print(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

int run(const Options& options) {
  const std::vector<const Case*> cases = find_cases(options.filters);
  const std::vector<Target> targets = find_targets(options);
  size_t total = 0;
  for (const Target& target : targets) {
    for (const Case* test : cases) total += applies(*test, target) ? 1 : 0;
  }
  print(options.json ? text(R"({"total": )", total, "}") : text("seed ", options.seed));

  size_t failed = 0;
  for (const Target& target : targets) {
    for (const Case* test : cases) {
      if (!applies(*test, target)) continue;
      if (options.json) {
        print(text(R"({"backend": )", json_string(target.backend), R"(, "case": )", json_string(test->name), "}"));
      }
      const auto [failure, calls] = run_case(*test, target, options);
      failed += failure.empty() ? 0 : 1;
      if (options.json) {
        print(text(R"({"failure": )", failure.empty() ? "null" : json_string(failure), "}"));
      } else {
        print(text(failure.empty() ? "ok    " : "FAIL  ", target.backend, "  ", test->name,
                   options.kernel.empty() ? "" : text(" (calls: ", calls, ")"), failure.empty() ? "" : "\n      ",
                   failure));
      }
    }
  }
  if (!options.json) print(text(total - failed, " passed, ", failed, " failed"));
  return failed == 0 ? 0 : 1;
}

}  // namespace
}  // namespace ferrule::conformance

int main(int count, char** words) {
  try {
    return ferrule::conformance::run(ferrule::conformance::parse({words, static_cast<size_t>(count)}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
