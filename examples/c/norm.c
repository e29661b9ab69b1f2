/* cc norm.c $(pkg-config --cflags --libs ferrule) */
#include <ferrule/ferrule.h>
#include <stdio.h>

int main(void) {
  const float x[2][4] = {{3, 3, 3, 3}, {0, 0, 0, -8}};
  const float weight[4] = {1, 2, 3, 4};
  float y[2][4];
  const int64_t shape[] = {2, 4};
  const ferrule_tensor in = {.data = x, .dtype = FERRULE_FLOAT32, .rank = 2, .shape = shape};
  const ferrule_tensor out = {.data = y, .dtype = FERRULE_FLOAT32, .rank = 2, .shape = shape};
  const ferrule_tensor scale = {.data = weight, .dtype = FERRULE_FLOAT32, .rank = 1, .shape = shape + 1};

  if (ferrule_rms_norm(NULL, &out, &in, &scale, 1e-6F, 0) != FERRULE_OK) {
    fprintf(stderr, "%s\n", ferrule_last_error());
    return 1;
  }
  for (int row = 0; row < 2; ++row) printf("%.3f %.3f %.3f %.3f\n", y[row][0], y[row][1], y[row][2], y[row][3]);
  return 0;
}
