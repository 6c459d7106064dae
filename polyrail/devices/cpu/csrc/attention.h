// Paged attention, one kernel for prefill and decode.
//
// A sequence's keys are cut into segments at fixed positions. Each segment gives a query a partial
// softmax, and the partials are merged in order. A masked key adds an exact zero. So a query's
// result does not depend on which queries share its tile, or on which threads take its segments.
#pragma once

#include <vector>

#include "attention_products.h"
#include "functions.h"

#if defined(__AMX_BF16__)
#include "amx_attention_products.h"
#endif

namespace polyrail {

struct AttentionVariant {
  float scale;
  bool causal;
  int64_t window;             // 0 for none
  float soft_cap;             // 0 for none
  std::vector<float> slopes;  // empty for none
};

template <class W>
struct Attention {
  using Input = typename Product<W>::Input;
  using Products = AttentionProducts<W>;
  using Page = polyrail::Page<W>;
  static constexpr int kSegmentPages = kSegmentKeys / kLanes;
  static constexpr int kBandQueries = 48;

  KvLayout<W> layout;
  AttentionVariant variant;
  Matrix<float> q;
  Matrix<W> cache;
  const int32_t *query_starts, *lengths;
  Matrix<int32_t> block_tables;
  const int32_t* prefixes;      // null for none
  Matrix<float> relative_bias;  // absent for none
  const float* sinks;           // null for none
  Matrix<float> out;

  void operator()(Team& team) const {
    if (!indices_are_valid(team)) return;
    std::vector<Band> bands = cut_bands();
    int64_t tasks = bands.size(), most_queries = 0, most_segments = 0;
    for (const Band& band : bands) {
      most_queries = std::max(most_queries, band.count);
      most_segments = std::max(most_segments, band.end_segment - band.first_segment);
    }
    if (tasks >= 4 * team.size() || most_segments == 1) {
      return for_each(team, tasks, [&](int64_t task, const Workspace& space) {
        const Band& band = bands[task];
        load_queries(band, space);
        combine(band, space,
                [&](int64_t segment) { return attend(band, segment, space, space.part); });
      });
    }
    // There are too few bands for all the threads, as when one long sequence decodes, so the
    // threads divide the segments instead.
    int64_t part_size = most_queries * partial_size();
    float* parts = team.scratch.reserve<float>(tasks * most_segments * part_size);
    auto part_of = [&](int64_t task, int64_t segment) {
      return parts + (task * most_segments + segment - bands[task].first_segment) * part_size;
    };
    for_each(team, tasks * most_segments, [&](int64_t piece, const Workspace& space) {
      int64_t task = piece / most_segments;
      int64_t segment = bands[task].first_segment + piece % most_segments;
      if (segment >= bands[task].end_segment) return;
      load_queries(bands[task], space);
      attend(bands[task], segment, space, part_of(task, segment));
    });
    for_each(team, tasks, [&](int64_t task, const Workspace& space) {
      combine(bands[task], space, [&](int64_t segment) { return part_of(task, segment); });
    });
  }

 private:
  // Up to kBandQueries queries of one sequence that share a KV head. A sequence's queries are
  // numbered token by token, and within a token by head.
  struct Band {
    int64_t sequence, kv_head, first, count, first_segment, end_segment;
  };

  struct Query {
    int64_t row, head;
    int32_t position, first_key, end_key;
  };

  struct Workspace {
    Products products;
    Query* queries;
    Input *inputs, *weights;
    float *scores, *part, *total;
    W* latent_values;
  };

  // A query's partial softmax: the weighted sum of values, the best score, the sum of weights.
  int64_t partial_size() const { return layout.padded_dim() + kLanes; }
  float& best_score(float* partial) const { return partial[layout.padded_dim()]; }
  float& weight_sum(float* partial) const { return partial[layout.padded_dim() + 1]; }

  int64_t group_size() const { return q.columns / layout.head_dim / layout.kv_heads; }
  int64_t page_of(int64_t key) const {
    return key / layout.block_size * layout.block_pages() + key % layout.block_size / kLanes;
  }

  template <class Run>
  void for_each(Team& team, int64_t tasks, Run run) const {
    team.share(tasks, [&](Worker& worker) {
      const Workspace space = workspace(worker);
      while (auto task = worker.next_task()) run(*task, space);
    });
  }

  Workspace workspace(Worker& worker) const {
    int64_t band_size = kBandQueries * partial_size(),
            tile_size = Products::kMostRows * kSegmentKeys;
    int64_t query_floats = kBandQueries * sizeof(Query) / sizeof(float);
    int64_t value_floats = layout.latent_dim ? kSegmentKeys * layout.padded_dim() : 0;
    float* values =
        worker.scratch.reserve<float>(value_floats + 3 * band_size + 2 * tile_size + query_floats);
    float* bands = values + value_floats;
    float* tiles = bands + 3 * band_size;
    return {.products = Products(layout),
            .queries = reinterpret_cast<Query*>(tiles + 2 * tile_size),
            .inputs = reinterpret_cast<Input*>(bands),
            .weights = reinterpret_cast<Input*>(tiles),
            .scores = tiles + tile_size,
            .part = bands + band_size,
            .total = bands + 2 * band_size,
            .latent_values = reinterpret_cast<W*>(values)};
  }

  bool indices_are_valid(Team& team) const {
    int64_t most_keys = block_tables.columns * layout.block_size;
    for (int64_t sequence = 0; sequence < block_tables.rows; ++sequence) {
      int64_t start = query_starts[sequence], end = query_starts[sequence + 1];
      if (!team.in_range(start, end, "a sequence has no queries") ||
          !team.in_range(end, q.rows + 1, "a sequence runs past the queries") ||
          !team.in_range(lengths[sequence] - 1, most_keys, "a length is outside its table") ||
          (variant.causal &&
           !team.in_range(end - start - 1, lengths[sequence], "more queries than keys")))
        return false;
      for (int64_t i = 0; i < ceil_div(lengths[sequence], layout.block_size); ++i)
        if (!team.in_range(block_tables[sequence][i], cache.rows, "a block is outside the cache"))
          return false;
    }
    return true;
  }

  Query query_of(int64_t sequence, int64_t kv_head, int64_t number) const {
    int64_t row = query_starts[sequence] + number / group_size();
    int32_t length = lengths[sequence], position = length - query_starts[sequence + 1] + row;
    int32_t prefix = prefixes ? std::min(prefixes[sequence], length) : 0;
    return {.row = row,
            .head = kv_head * group_size() + number % group_size(),
            .position = position,
            .first_key = variant.window ? std::max<int32_t>(0, position + 1 - variant.window) : 0,
            .end_key = variant.causal ? std::max(position + 1, prefix) : length};
  }

  std::vector<Band> cut_bands() const {
    std::vector<Band> bands;
    for (int64_t sequence = 0; sequence < block_tables.rows; ++sequence) {
      int64_t queries = (query_starts[sequence + 1] - query_starts[sequence]) * group_size();
      for (int64_t kv_head = 0; kv_head < layout.kv_heads; ++kv_head)
        for (int64_t first = 0; first < queries; first += kBandQueries) {
          int64_t count = std::min<int64_t>(kBandQueries, queries - first);
          int64_t first_page = page_of(query_of(sequence, kv_head, first).first_key);
          int64_t last_page = page_of(query_of(sequence, kv_head, first + count - 1).end_key - 1);
          bands.push_back({sequence, kv_head, first, count, first_page / kSegmentPages,
                           last_page / kSegmentPages + 1});
        }
    }
    return bands;
  }

  void load_queries(const Band& band, const Workspace& space) const {
    for (int64_t i = 0; i < band.count; ++i) {
      Query query = space.queries[i] = query_of(band.sequence, band.kv_head, band.first + i);
      convert_row(q[query.row] + query.head * layout.head_dim, layout.head_dim,
                  space.inputs + i * layout.padded_dim());
    }
  }

  // Folds the band's partials, segment by segment, and writes its output.
  template <class PartOf>
  void combine(const Band& band, const Workspace& space, PartOf part_of) const {
    for (int64_t i = 0; i < band.count; ++i) weight_sum(space.total + i * partial_size()) = 0;
    for (int64_t segment = band.first_segment; segment < band.end_segment; ++segment) {
      float* part = part_of(segment);
      for (int64_t i = 0; i < band.count; ++i)
        fold(part + i * partial_size(), space.total + i * partial_size());
    }
    for (int64_t i = 0; i < band.count; ++i) {
      Query query = query_of(band.sequence, band.kv_head, band.first + i);
      float* total = space.total + i * partial_size();
      float sink = sinks ? std::exp(sinks[query.head] - best_score(total)) : 0;
      float scale = 1 / (weight_sum(total) + sink);
      float* target = out[query.row] + query.head * layout.value_dim();
      for (int64_t d = 0; d < layout.value_dim(); d += kLanes)
        store(target + d, load(total + d) * scale, layout.value_dim() - d);
    }
  }

  void fold(float* part, float* total) const {
    if (weight_sum(part) == 0) return;
    if (weight_sum(total) == 0) return void(std::copy_n(part, partial_size(), total));
    float best = std::max(best_score(part), best_score(total));
    Vec of_part = exp(splat(best_score(part) - best));
    Vec of_total = exp(splat(best_score(total) - best));
    for (int64_t d = 0; d < partial_size(); d += kLanes)  // this scales the sum of weights too
      store(total + d, fma(load(part + d), of_part, load(total + d) * of_total));
    best_score(total) = best;
  }

  // Writes the partials of the band's queries over one segment to `part`, and returns it.
  float* attend(const Band& band, int64_t segment, const Workspace& space, float* part) const {
    Page pages[kSegmentPages];
    int64_t count = find_pages(band, segment, space, pages);
    int64_t tiles = ceil_div(band.count, Products::kMostRows);
    for (int64_t tile = 0; tile < tiles; ++tile) {
      int64_t first = band.count * tile / tiles, end = band.count * (tile + 1) / tiles;
      int64_t seen = count;
      while (seen > 0 && pages[seen - 1].first_key >= space.queries[end - 1].end_key) --seen;
      int64_t rows = end - first;
      float* partials = part + first * partial_size();
      space.products.score(rows, space.inputs + first * layout.padded_dim(), pages, seen,
                           space.scores);
      for (int i = 0; i < rows; ++i)
        weigh(space.queries[first + i], pages, seen, space.scores + i * kSegmentKeys,
              space.weights + i * kSegmentKeys, partials + i * partial_size());
      space.products.mix(rows, space.weights, pages, seen, partials, partial_size());
    }
    return part;
  }

  int64_t find_pages(const Band& band, int64_t segment, const Workspace& space, Page* pages) const {
    int64_t first = std::max(segment * kSegmentPages, page_of(space.queries[0].first_key));
    int64_t last_page = page_of(space.queries[band.count - 1].end_key - 1);
    int64_t end = std::min((segment + 1) * kSegmentPages, last_page + 1);
    for (int64_t page = first; page < end; ++page) {
      int64_t block = page / layout.block_pages(), within = page % layout.block_pages();
      int64_t first_key = block * layout.block_size + within * kLanes;
      int64_t end_key = std::min(
          {first_key + kLanes, (block + 1) * layout.block_size, int64_t(lengths[band.sequence])});
      const W* data =
          cache[block_tables[band.sequence][block]] + layout.page_offset(band.kv_head, within);
      pages[page - first] = {data, data + layout.values_offset(), int32_t(first_key),
                             int32_t(end_key)};
      if (layout.latent_dim) {
        W* values = space.latent_values + (page - first) * layout.padded_dim() * kLanes;
        layout.extract_values(data, values);
        pages[page - first].values = values;
      }
      if constexpr (kIsInt8<W>) {
        __builtin_prefetch(data + layout.key_scales_offset());
        __builtin_prefetch(data + layout.value_scales_offset());
      }
    }
    return end - first;
  }

  // Turns one query's scores into weights relative to the best of them.
  void weigh(const Query& query, const Page* pages, int64_t count, float* scores, Input* weights,
             float* partial) const {
    const float scale = variant.scale, cap = variant.soft_cap;
    const float slope = variant.slopes.empty() ? 0 : variant.slopes[query.head];
    const int32_t first_key = query.first_key, end_key = query.end_key;
    Vec bests = splat(-std::numeric_limits<float>::max()), sums = {};
    for (int64_t page = 0; page < count; ++page) {
      Ints keys = lane_numbers() + pages[page].first_key;
      Vec score = load(scores + page * kLanes);
      score =
          soft_capped(scaled(score, pages[page].data + layout.key_scales_offset()) * scale, cap);
      if (slope != 0) score += slope * __builtin_convertvector(keys - query.position, Vec);
      if (relative_bias) score += bias_from(pages[page].first_key - query.position, query.head);
      score = keys >= first_key ? score : splat(-kInfinity);
      score = keys < std::min(end_key, pages[page].end_key) ? score : splat(-kInfinity);
      store(scores + page * kLanes, score);
      bests = max(score, bests);
    }
    float best = max_of(bests);
    for (int64_t page = 0; page < count; ++page) {
      Vec weight = exp(load(scores + page * kLanes) - best);
      store(weights + page * kLanes,
            scaled(weight, pages[page].data + layout.value_scales_offset()));
      sums += weight;
    }
    store(&best_score(partial), Vec{});
    best_score(partial) = best;
    weight_sum(partial) = sum_of(sums);
  }

  // Both matmuls use the int8 codes directly, so the scales are applied to the scores and to the
  // softmax weights instead. A zero stays zero, because the scale of an unwritten slot may be NaN.
  static Vec scaled(Vec x, const W* scales) {
    if constexpr (kIsInt8<W>) return x == 0 ? x : x * load_bits<Vec>(scales);
    return x;
  }

  // The relative bias of consecutive keys, the first of which is `ahead` of its query.
  Vec bias_from(int64_t ahead, int64_t head) const {
    int64_t reach = relative_bias.rows / 2;
    auto bias_at = [&](int lane) {
      return relative_bias[reach + std::clamp(ahead + lane, -reach, reach)][head];
    };
    if (ahead >= reach || ahead + kLanes <= -reach) return splat(bias_at(0));
    Vec bias;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) bias[lane] = bias_at(lane);
    return bias;
  }
};

}  // namespace polyrail
