// The table of C functions through which the engine reaches Core AI. One driver is Python, and one is Swift.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

// Memory that is lent until the function that is given it returns.
typedef struct {
  const char* dtype;  // As torch and Core AI both spell it, such as "float32".
  size_t rank;
  const int64_t* shape;
  const int64_t* strides;  // In elements.
  void* data;
} PomonaArray;

// An argument or a result of a Core AI function.
typedef struct {
  const char* name;
  PomonaArray array;  // What the engine gives is dense.
  void* held;         // A handle from make_state, in place of the array.
  bool is_state;      // Whether the function takes it as state, and not as an input.
} PomonaArgument;

// How a driver answers, from any thread, before its function returns.
typedef struct PomonaReply {
  void (*give)(struct PomonaReply*, const PomonaArgument*);
  void (*decline)(struct PomonaReply*, const char* why);   // Core AI's own error. The engine says what it was doing.
  void (*fail)(struct PomonaReply*, const char* message);  // Any other. The engine tries nothing else.
} PomonaReply;

// The texts last for good.
typedef struct {
  const char* platform;      // Such as "macOS".
  const char* architecture;  // Null if it cannot be asked for, so that each bundle has to be tried.
  const char* program;       // Whose bookmarks these are. Null if the driver makes none.
  bool is_system;            // Whether the runtime is that of the OS. The one in coreai-core has only the CPU.
} PomonaDevice;

typedef struct {
  const char* path;     // No symbolic link leads to its files.
  const char* compute;  // "gpu", "neural-engine" or "cpu". "default" asks for the system's options, unchanged.
  bool is_bundle;
  bool expects_reshapes;
  bool wants_bookmark;  // If so, load gives one as a vector of uint8, and the engine then removes the folder.
} PomonaAsset;

// Any thread may call these. A driver sees to it that calls on one model do not overlap.
typedef struct {
  void (*device)(PomonaDevice*, PomonaReply*);

  // Each returns a model. A bookmark that has gone stale is declined.
  void* (*load)(const PomonaAsset*, PomonaReply*);
  void* (*resume)(const void* bookmark, size_t size, PomonaReply*);

  // Gives each input and state, with no strides and no data. A dynamic size is negative.
  void* (*load_function)(void* model, const char* name, PomonaReply*);

  // Gives each output.
  void (*run)(void* function, const PomonaArgument*, size_t count, PomonaReply*);

  // A copy of the array, or zeros if it has no data, laid out as `function` likes it.
  void* (*make_state)(void* function, const PomonaArgument*, PomonaReply*);
  void* (*copy_state)(void* state, PomonaReply*);
  void (*read_state)(void* state, PomonaReply*);

  void (*release)(void* handle);
  void (*warn)(const char* message);

  // Deletes a bookmark's model from the system's cache. It is declined while that is in use. May be null.
  void (*forget)(const void* bookmark, size_t size, PomonaReply*);
} PomonaDriver;

// Copies between two arrays of one dtype and shape. A source with no data is all zeros. False if they do not match.
bool pomona_copy(const PomonaArray* from, const PomonaArray* to);

// The driver in runtime_bridge/swift/CoreAIDriver, for a program that links it. Null where there is no Core AI.
const PomonaDriver* pomona_swift_driver(void);

#ifdef __cplusplus
}
#endif
