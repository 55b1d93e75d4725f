"""The private names that lowering needs, a module for each library. Core AI's are in coreai/ir/bindings.py."""
