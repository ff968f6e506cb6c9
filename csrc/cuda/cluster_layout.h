// Builds the cluster kernel's layout on the host.
#pragma once

#include <cstring>
#include <functional>
#include <numeric>
#include <queue>
#include <vector>

#include "cluster_plan.h"

namespace jc {

class ClusterLayoutBuilder {
 public:
  explicit ClusterLayoutBuilder(const JcClusterRequest& request) : request_(request) {}

  // Does not call `allocate` if the request is invalid, or if the kernel cannot index the matrix.
  void build(char* (*allocate)(int64_t), ClusterLayout& layout) {
    const JcClusterRequest& request = request_;
    if (request.node_count > UINT16_MAX - 2 * kWarpSize || request.block_count < 1 ||
        request.block_count > kMaxClusterSize || request.threads < kWarpSize ||
        request.threads > kClusterThreads || request.threads % kWarpSize ||
        request.chunk < kQuadSize)
      return;
    layout = {};
    layout.padded_rows = (request.node_count + kWarpSize - 1) / kWarpSize * kWarpSize + kWarpSize;
    layout.block_count = request.block_count;
    layout.warp_count = request.threads / kWarpSize;
    group_by_row();
    if (!assign_tiles(layout) || !number_rows(layout)) return;

    Arena arena(128);
    const int64_t blocks = layout.block_count;
    layout.rows = arena.allocate(node_.size() * sizeof(ClusterRow));
    layout.warp_tile_ptr = arena.allocate(warp_tile_ptr_.size() * sizeof(int32_t));
    layout.tiles = arena.allocate(blocks * layout.max_tiles * sizeof(Tile));
    layout.columns = arena.allocate(blocks * layout.max_quads * kWarpSize * sizeof(LaneQuad));
    char* storage = allocate(arena.size);
    if (!storage) throw std::bad_alloc();
    std::memset(storage, 0, arena.size);
    fill_storage(layout, storage);
  }

 private:
  // How many of a row's remaining entries are examined for the least loaded bank.
  static constexpr size_t kBankCandidates = 64;
  static constexpr int kTileCost = 2;  // in quads

  int64_t get_degree(int32_t node) const { return row_ptr_[node + 1] - row_ptr_[node]; }

  void group_by_row() {
    row_ptr_.assign(request_.node_count + 2, 0);
    for (int64_t i = 0; i < request_.entry_count; ++i) ++row_ptr_[request_.rows[i] + 2];
    std::partial_sum(row_ptr_.begin(), row_ptr_.end(), row_ptr_.begin());
    columns_.resize(request_.entry_count);
    for (int64_t i = 0; i < request_.entry_count; ++i)
      columns_[row_ptr_[request_.rows[i] + 1]++] = request_.cols[i];
  }

  // Cuts the rows, sorted by degree, into tiles, and gives each to the least loaded warp.
  bool assign_tiles(const ClusterLayout& layout) {
    by_degree_.resize(request_.node_count);
    std::iota(by_degree_.begin(), by_degree_.end(), 0);
    std::stable_sort(by_degree_.begin(), by_degree_.end(),
                     [&](int32_t a, int32_t b) { return get_degree(a) > get_degree(b); });
    std::vector<Tile> tiles;
    for (int64_t first = 0; first < request_.node_count; first += tiles.back().row_count) {
      const int64_t degree = get_degree(by_degree_[first]);
      int bits = 0;
      while (bits < kWarpBits && degree > request_.chunk << bits) ++bits;
      const int64_t quad_count = (degree + (kQuadSize << bits) - 1) / (kQuadSize << bits);
      if (quad_count > UINT16_MAX) return false;
      const auto row_count =
          uint8_t(std::min<int64_t>(kWarpSize >> bits, request_.node_count - first));
      tiles.push_back({uint16_t(first), row_count, uint8_t(bits), 0, uint16_t(quad_count)});
    }
    std::stable_sort(tiles.begin(), tiles.end(),
                     [](Tile a, Tile b) { return a.quad_count > b.quad_count; });
    if (tiles[0].quad_count > request_.max_warp_quads) return false;

    using Load = std::pair<int64_t, int>;
    std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
    warp_tiles_.resize(layout.block_count * layout.warp_count);
    for (size_t warp = 0; warp < warp_tiles_.size(); ++warp) loads.push({0, int(warp)});
    for (const Tile tile : tiles) {
      const auto [load, warp] = loads.top();
      loads.pop();
      loads.push({load + tile.quad_count + kTileCost, warp});
      warp_tiles_[warp].push_back(tile);
    }
    return true;
  }

  // Numbers the rows and the quads in the order in which each block's warps visit them.
  bool number_rows(ClusterLayout& layout) {
    block_tiles_.resize(layout.block_count);
    for (int rank = 0; rank < layout.block_count; ++rank) {
      std::vector<Tile>& tiles = block_tiles_[rank];
      int quad_count = 0;
      for (int warp = 0; warp < layout.warp_count; ++warp) {
        warp_tile_ptr_.push_back(tiles.size());
        for (Tile tile : warp_tiles_[warp * layout.block_count + rank]) {
          const auto first = by_degree_.begin() + tile.first_row;
          tile.first_row = node_.size(), tile.first_quad = quad_count;
          node_.insert(node_.end(), first, first + tile.row_count);
          if ((quad_count += tile.quad_count) > UINT16_MAX) return false;
          tiles.push_back(tile);
        }
      }
      warp_tile_ptr_.push_back(tiles.size());
      layout.first_row[rank + 1] = node_.size();
      layout.max_rows = std::max<int>(layout.max_rows, node_.size() - layout.first_row[rank]);
      layout.max_tiles = std::max<int>(layout.max_tiles, tiles.size());
      layout.max_quads = std::max(layout.max_quads, quad_count);
    }
    return true;
  }

  void fill_storage(const ClusterLayout& layout, char* storage) {
    auto* rows = reinterpret_cast<ClusterRow*>(storage + layout.rows);
    std::vector<int32_t> position(node_.size());
    for (size_t row = 0; row < node_.size(); ++row) {
      const int32_t node = node_[row];
      const auto read = [&](const float* scale) { return scale ? scale[node] : 1.f; };
      rows[row] = {node, read(request_.output_scale), read(request_.col_scale),
                   read(request_.inv_col_scale)};
      position[node] = row;
    }
    for (int32_t& column : columns_) column = position[column];
    std::copy(warp_tile_ptr_.begin(), warp_tile_ptr_.end(),
              reinterpret_cast<int32_t*>(storage + layout.warp_tile_ptr));
    auto* tiles = reinterpret_cast<Tile*>(storage + layout.tiles);
    auto* columns = reinterpret_cast<uint16_t*>(storage + layout.columns);
    for (int64_t rank = 0; rank < layout.block_count; ++rank) {
      std::copy(block_tiles_[rank].begin(), block_tiles_[rank].end(),
                tiles + rank * layout.max_tiles);
      for (const Tile tile : block_tiles_[rank]) {
        fill_tile(tile, layout.padded_rows - kWarpSize,
                  columns + (rank * layout.max_quads + tile.first_quad) * kWarpSize * kQuadSize);
      }
    }
  }

  // Orders each row's entries so that the 32 loads of a warp fall in different banks.
  void fill_tile(Tile tile, int zero_row, uint16_t* out) {
    const int tile_rows = kWarpSize >> tile.split_bits;
    int32_t *next[kWarpSize] = {}, *end[kWarpSize] = {};
    for (int i = 0; i < tile.row_count; ++i) {
      next[i] = columns_.data() + row_ptr_[node_[tile.first_row + i]];
      end[i] = columns_.data() + row_ptr_[node_[tile.first_row + i] + 1];
    }
    for (int slot = 0; slot < kQuadSize * tile.quad_count; ++slot) {
      int bank_loads[kWarpSize] = {}, selected[kWarpSize];
      const auto is_less_loaded = [&](uint32_t a, uint32_t b) {
        return bank_loads[a % kWarpSize] < bank_loads[b % kWarpSize];
      };
      for (int i = 0; i < kWarpSize; ++i) {
        const int lane = (i + slot) % kWarpSize, row = lane % tile_rows;
        selected[lane] = -1;
        if (next[row] == end[row]) continue;
        int32_t* last = next[row] + std::min<size_t>(end[row] - next[row], kBankCandidates);
        std::iter_swap(next[row], std::min_element(next[row], last, is_less_loaded));
        selected[lane] = *next[row]++;
        ++bank_loads[selected[lane] % kWarpSize];
      }
      const int padding =
          zero_row + (std::min_element(bank_loads, bank_loads + kWarpSize) - bank_loads);
      for (int lane = 0; lane < kWarpSize; ++lane)
        out[(slot / kQuadSize * kWarpSize + lane) * kQuadSize + slot % kQuadSize] =
            selected[lane] < 0 ? padding : selected[lane];
    }
  }

  const JcClusterRequest& request_;
  std::vector<int64_t> row_ptr_;
  std::vector<int32_t> columns_, by_degree_, node_ /* by row */, warp_tile_ptr_;
  std::vector<std::vector<Tile>> warp_tiles_, block_tiles_;
};

}  // namespace jc
