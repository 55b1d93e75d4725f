// XGrammar's public headers include this one, but its package exports only the folder include/, which it lies beside.
#pragma once

#include <../3rdparty/dlpack/include/dlpack/dlpack.h>
