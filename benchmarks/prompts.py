"""What the language models are asked."""

import itertools

TEXTS = (
    "The orchard on the north slope was planted in 1962. It has forty rows of trees, and most of them still bear "
    "fruit. Pickers arrive in the second week of September, and the last crates leave before the first frost.",
    "Dear tenants, the water will be turned off on Tuesday between nine and noon while we replace a valve in the "
    "basement. Please fill a few bottles beforehand. We are sorry for the trouble, and thank you for your patience.",
)
CODE = (
    "def total(items):\n    result = 0\n    for item in items:\n        if item.price > 0:\n"
    "            result += item.price * item.count\n    return result\n",
    "class Queue:\n    def __init__(self):\n        self.items = []\n\n    def push(self, item):\n"
    "        self.items.append(item)\n\n    def pop(self):\n        return self.items.pop(0)\n",
)
ON_TEXT = ("Correct any spelling mistakes in this text", "Quote this text exactly", "Put each sentence on a line")
ON_CODE = ("Add type hints to this code", "Add a docstring to this code", "Rename items to entries in this code")
PROMPTS = {
    "that edit, quote or reformat": [
        f"{task}:\n\n{given}" for task, given in (*itertools.product(ON_TEXT, TEXTS), *itertools.product(ON_CODE, CODE))
    ],
    "of free text": ["Why is the sky blue?", "Tell a story about a fox.", "How is bread made?", "Describe Lisbon."],
}
# None is in the text that a draft head is distilled on, which the model writes itself.
FREE_TEXT = [
    *PROMPTS["of free text"],
    "What causes the seasons?",
    "Write a short letter to a friend who has moved abroad.",
    "Give me advice for my first week in a new job.",
    "Explain how vaccines work.",
    "What are the pros and cons of living in a small town?",
    "Summarize the plot of Hamlet.",
    "My houseplant's leaves are turning yellow. What should I do?",
    "In what ways did the printing press change Europe?",
]
