// Assertions. A failed one throws, and ends its case.
#pragma once

#include <cmath>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "base/text.h"
#include "ferrule/status.h"

namespace ferrule::conformance {

using Values = std::vector<double>;

template <class... Parts>
void expect(bool holds, const Parts&... parts) {
  if (!holds) throw std::runtime_error(text(parts...));
}

inline void expect_ok(const Status& status) { expect(static_cast<bool>(status), status.message()); }

inline void expect_error(const Status& status, StatusCode code, std::string_view part) {
  expect(status.code() == code && status.message().find(part) != std::string::npos, "expected an error with \"", part,
         "\", got \"", status.message(), "\"");
}

/// Each value is within `bound(i)` of the expected one. NaN matches NaN alone.
template <class Bound>
void expect_within(const Values& got, const Values& expected, const Bound& bound) {
  expect(got.size() == expected.size(), "expected ", expected.size(), " values, got ", got.size());
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == expected[i] || std::abs(got[i] - expected[i]) <= bound(i)) continue;
    if (std::isnan(got[i]) && std::isnan(expected[i])) continue;
    std::ostringstream message;
    message.precision(9);
    message << "element " << i << " is " << got[i] << ", expected " << expected[i] << " within " << bound(i);
    throw std::runtime_error(message.str());
  }
}

inline void expect_equal(const Values& got, const Values& expected) {
  expect_within(got, expected, [](size_t /*i*/) { return 0.0; });
}

/// The L2 norm of the error over that of the expected values.
inline double relative_error(const Values& got, const Values& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < got.size(); ++i) {
    error += std::pow(got[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace ferrule::conformance
