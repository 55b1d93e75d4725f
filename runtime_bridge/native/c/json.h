// JSON parsing for Swift, whose own parsers lose the order of keys. A schema and a chat template depend on that order.
#pragma once

#include "model.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  kPomonaJsonNull,
  kPomonaJsonBool,
  kPomonaJsonInt,
  kPomonaJsonDouble,
  kPomonaJsonString,
  kPomonaJsonKey,
  kPomonaJsonStart,  // Of an array or an object.
  kPomonaJsonArrayEnd,
  kPomonaJsonObjectEnd,
} PomonaJsonKind;

typedef struct {
  PomonaJsonKind kind;
  int64_t integer;  // Also a bool.
  double number;
  const char* text;
  size_t length;
} PomonaJsonEvent;

// Gives each event of the text in order. It returns null, or else a message for the caller to free().
char* pomona_parse_json(const char* text, size_t length, void* context,
                        void (*receive)(void* context, const PomonaJsonEvent*));

#ifdef __cplusplus
}
#endif
