"""Compare the test-only module CoreAI with Apple's, declaration by declaration.

python tests/runtime_bridge/swift/interface.py CoreAIRuntime.swiftinterface CoreAIDelegates.swiftinterface
"""

import re
import sys
from pathlib import Path

TYPE = re.compile(r"\b(?:struct|class|enum|protocol|extension) (?:\w+(?:::|\.))*(\w+)")
# What says nothing of a signature or of ownership: availability, inlining, and the qualifiers of a name.
UNSAID = re.compile(r"@available\(.*?\)|@export\(\w+\)|@_hasMissing\w+|\bfinal\b|\w+::|\b[A-Z]\w*\.(?=[A-Z])")


def declarations(text):
    """Each public declaration and enum case, with its lifetimes and the type that it is in, and without its body."""
    text = re.sub(r"(?<=[(,])\n\s*|\n\s*(?=\))", "", text)  # A list of parameters on one line.
    found, scopes, lifetime = set(), [], ""
    for line in UNSAID.sub("", UNSAID.sub("", re.sub(r"//.*", "", text))).splitlines():
        head, owner = line.partition("{")[0].strip(), next(filter(None, reversed(scopes)), "")
        if re.search(r"\bpublic\b", head) or head.startswith("case "):
            if re.search(r"\b(let|var)\b", head):
                head = head.partition(" = ")[0]
            found.add((owner, re.sub(r"\s", "", lifetime + head)))
        lifetime = head if head.startswith(("@_lifetime", "@discardableResult")) and "{" not in line else ""
        named = TYPE.search(head)
        for brace in re.findall("[{}]", line):
            scopes = [*scopes, named and named[1]] if brace == "{" else scopes[:-1]
    return found


def differences(apples):
    """The declarations of the stand-in that these interface files lack."""
    ours = set().union(*(declarations(path.read_text()) for path in Path(__file__).parent.glob("CoreAI/*.swift")))
    assert ours
    return sorted(ours.difference(*(declarations(Path(path).read_text()) for path in apples)))


if __name__ == "__main__":
    sys.exit("\n".join(f"Apple's {owner} has no {each}" for owner, each in differences(sys.argv[1:])) or None)
