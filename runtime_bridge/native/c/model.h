// core/model.h in C, for Swift. A function that can fail returns null, or else a message for the caller to free().
#pragma once

#include "driver.h"

#ifdef __cplusplus
extern "C" {
#endif

// Calls on a model and its forks take turns. One that is idle may be freed at any time.
typedef struct PomonaModel PomonaModel;

typedef enum { kPomonaNone, kPomonaBool, kPomonaInt, kPomonaDouble, kPomonaText, kPomonaTensor } PomonaKind;

typedef struct {
  const char* name;  // Null for an input that is given by its place.
  PomonaKind kind;
  int64_t integer;  // Also a bool.
  double number;
  const char* text;
  PomonaArray array;
  bool is_changed_input;  // Of a result: whether it is the new value of an input that eager changes in place.
} PomonaValue;

typedef void (*PomonaValueReceiver)(void* context, const PomonaValue*);

// With no driver, a load of a Core AI file says that this system has none.
char* pomona_register_backends(const PomonaDriver* driver);

// `compute` is empty for the unit that the file asks for.
char* pomona_model_load(const char* path, const char* sidecar_dir, const char* compute, PomonaModel** loaded);
char* pomona_model_fork(const PomonaModel*, PomonaModel** forked);
void pomona_model_free(PomonaModel*);

// Each gives texts.
void pomona_model_methods(const PomonaModel*, void* context, PomonaValueReceiver);
void pomona_model_assets(const PomonaModel*, void* context, PomonaValueReceiver);

char* pomona_model_run(PomonaModel*, const char* method, const PomonaValue* inputs, size_t count, void* context,
                       PomonaValueReceiver);
char* pomona_model_reset(PomonaModel*);

void pomona_seed(uint64_t seed);

#ifdef __cplusplus
}
#endif
