// Keeps Core AI's structs out of the layout of our classes.

/// A class that stores a struct of a newer OS can crash an older one when anything lists all classes, as XCTest does.
/// A generic class is not on that list.
final class Box<Value> {
  let value: Value

  init(_ value: Value) { self.value = value }
}
