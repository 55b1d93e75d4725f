// Constrained decoding for the engine, from the package XGrammar.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// Makes XGrammar the grammar library of every engine. Without the trait StructuredOutput it does nothing.
void pomona_use_xgrammar(void);

#ifdef __cplusplus
}
#endif
