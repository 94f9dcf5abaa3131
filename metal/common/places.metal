// Places in an array that is seen as samples of (d, h, w, channels).
#pragma once
#include "common/threads.metal"

struct PoolPlace {
  pool_index sample;
  int d, h, w, channel;
};

// The same sample and channel, somewhere else in the plane.
POOL_FN PoolPlace pool_moved(PoolPlace at, int d, int h, int w) {
  return PoolPlace{at.sample, d, h, w, at.channel};
}

// A place with the sizes of its array: all that a transform knows of any kind of window.
struct PoolSite {
  PoolPlace at;
  int depth, height, width, channels;
};

// The number of the site's cell in an operand that has samples of its own.
POOL_FN pool_index pool_site_cell(PoolSite site, pool_index sample) {
  return ((sample * site.depth + site.at.d) * site.height + site.at.h) * site.width + site.at.w;
}

POOL_FN pool_index pool_site_offset(PoolSite site) {
  return pool_site_cell(site, site.at.sample) * site.channels + site.at.channel;
}

// What stands in the padding: see Windows.pad_mode.
enum { POOL_PAD_CONSTANT, POOL_PAD_REPLICATE, POOL_PAD_REFLECT };

// The cell that stands at a position, which may be in the padding or beyond it.
template <int MODE>
POOL_FN int pool_standing(int position, int size) {
  const int nearest = pool_clamp(position, 0, size - 1);
  return MODE == POOL_PAD_REFLECT ? pool_clamp(nearest - (position - nearest), 0, size - 1)
                                  : nearest;
}
