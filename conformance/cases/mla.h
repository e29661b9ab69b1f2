// What the cases of latent and of paged attention share.
#pragma once

#include <algorithm>
#include <numeric>

#include "conformance/fixture.h"
#include "ferrule/mla.h"

namespace ferrule::conformance {

inline constexpr double kNanCode = 0x7f;

/// Random elements as a tensor takes them. For FP8 they are codes, of values up to 240.
inline Values random_elements(Fixture& fixture, int64_t count, DType dtype, double deviation = 1) {
  if (dtype != DType::kFloat8E4M3) return fixture.normal(count, dtype, deviation);
  Values codes(count);
  for (double& code : codes) code = static_cast<double>(fixture.below(0x78) + 0x80 * fixture.below(2));
  return codes;
}

inline double fp8_scale_for_tests() { return 3.0 / 128; }

inline Values values_of(Values elements, DType dtype) {
  if (dtype != DType::kFloat8E4M3) return elements;
  for (double& element : elements) {
    const int size = static_cast<int>(element) % 0x80;
    const double value = size == 0x7f ? NAN : std::ldexp(size % 8 + (size < 8 ? 0 : 8), std::max(size / 8, 1) - 10);
    element = (element < 0x80 ? value : -value) * fp8_scale_for_tests();
  }
  return elements;
}

inline std::optional<TensorView> if_fp8(DType dtype, const Tensor& scale) {
  return dtype == DType::kFloat8E4M3 ? std::optional(scale.view()) : std::nullopt;
}

/// Sequences on shuffled pages. Every other slot holds NaN, all of page 0 too, and every other entry of the table -1.
struct Paged {
  DType dtype;
  int64_t width;
  int64_t page_size;
  Values lengths;
  std::vector<Values> rows = {};  // Each sequence's elements.
  int64_t columns = 0;
  int64_t pages = 1;
  Values table = {};
  Values cache = {};

  int64_t sequences() const { return static_cast<int64_t>(lengths.size()); }

  double slot(int64_t sequence, int64_t key) const {
    return table[sequence * columns + key / page_size] * static_cast<double>(page_size) +
           static_cast<double>(key % page_size);
  }

  void fill(Fixture& fixture) {
    for (const double length : lengths) {
      const auto count = static_cast<int64_t>(length);
      if (rows.size() < lengths.size()) rows.push_back(random_elements(fixture, count * width, dtype));
      pages += (count + page_size - 1) / page_size;
      columns = std::max(columns, (count + page_size - 1) / page_size);
    }
    std::vector<int64_t> free(pages - 1);
    std::iota(free.begin(), free.end(), 1);
    table.assign(sequences() * columns, -1);
    cache.assign(pages * page_size * width, dtype == DType::kFloat8E4M3 ? kNanCode : NAN);
    for (int64_t sequence = 0; sequence < sequences(); ++sequence) {
      const int64_t count = std::ssize(rows[sequence]);
      for (int64_t at = 0, column = 0; at < count; at += page_size * width, ++column) {
        std::swap(free[fixture.below(std::ssize(free))], free.back());
        table[sequence * columns + column] = static_cast<double>(free.back());
        std::copy_n(&rows[sequence][at], std::min(page_size * width, count - at),
                    &cache[free.back() * page_size * width]);
        free.pop_back();
      }
    }
  }

  struct Tensors {
    Tensor pages, scale, table, lengths;

    LatentCache cache() const { return {pages, if_fp8(pages.view().dtype(), scale)}; }
    PagedSequences sequences() const { return {table, lengths}; }
  };

  Tensors place(Fixture& fixture, Layout layout = Layout::kDense) const {
    return {fixture.input(dtype, {pages, page_size, width}, cache, layout),
            fixture.input(DType::kFloat32, {1}, {fp8_scale_for_tests()}),
            fixture.input(index_type(fixture), {sequences(), columns}, table, layout),
            fixture.input(index_type(fixture), {sequences()}, lengths, layout)};
  }
};

/// Results in fp64, a query at a time.
struct Oracle {
  int64_t width;
  Values out = {};
  Values lse = {};
  std::optional<float> softcap = {};

  struct Run {
    const double* first;
    int64_t pitch;
  };

  void add(const double* query, int64_t depth, Run keys, Run values, int64_t count, double scale,
           double sink = -INFINITY) {
    Values weights(std::max<int64_t>(count, 0));
    for (int64_t key = 0; key < count; ++key)
      weights[key] = scale * std::inner_product(query, query + depth, keys.first + key * keys.pitch, 0.0);
    for (double& weight : weights) weight = softcap ? *softcap * std::tanh(weight / *softcap) : weight;
    const double largest = count > 0 ? std::ranges::max(weights) : 0;
    double total = 0;
    for (double& weight : weights) total += weight = std::exp(weight - largest);
    lse.push_back(largest + std::log(total));
    total += std::exp(sink - largest);
    out.resize(out.size() + width);
    double* sums = &out[out.size() - width];
    for (int64_t key = 0; key < count; ++key) {
      for (int64_t i = 0; i < width; ++i) sums[i] += weights[key] / total * values.first[key * values.pitch + i];
    }
  }

  void spoil(int64_t first_row, int64_t rows) {
    std::fill_n(&out[first_row * width], rows * width, NAN);
    std::fill_n(&lse[first_row], rows, NAN);
  }

  /// The contract's bounds, for each row by itself.
  void compare(const Tensor& got_out, const Tensor& got_lse) const {
    const DType dtype = got_out.view().dtype();
    expect_within(got_lse.values(), lse, [&](size_t i) {
      return std::isinf(lse[i]) ? 0 : (dtype == DType::kFloat32 ? 1e-5 * std::max(std::abs(lse[i]), 1.0) : 1e-2);
    });
    compare(got_out);
  }

  void compare(const Tensor& got_out) const {
    const DType dtype = got_out.view().dtype();
    const double bound = dtype == DType::kFloat32 ? 1e-4 : (dtype == DType::kFloat16 ? 2e-3 : 1e-2);
    const Values got = got_out.values();
    for (int64_t at = 0; at < std::ssize(out); at += width) {
      const Values row(got.begin() + at, got.begin() + at + width);
      const Values wanted(out.begin() + at, out.begin() + at + width);
      // A short row may nearly cancel.
      if (!std::isfinite(lse[at / width]) || width < 16) {
        expect_within(row, wanted, [&](size_t i) { return wanted[i] == 0 ? 0 : bound * (1 + std::abs(wanted[i])); });
      } else {
        expect(row == wanted || relative_error(row, wanted) <= bound, "row ", at / width, " has the relative error ",
               relative_error(row, wanted));
      }
    }
  }
};

}  // namespace ferrule::conformance
