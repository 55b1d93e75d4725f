import Pomona
import Testing

@Test func jsonKeepsItsOrderAndItsNumbersAndIsSpelledAsInPython() throws {
  let text = #"{"z": [1, 1.0, -2.5e-07, true, null, {}], "a": {"é/🍐": "\"\\\n\u0000"}, "": []}"#
  let json = try JSON(parsing: text)
  #expect(json.description == text)
  #expect(json == ["z": [1, 1.0, -2.5e-7, true, .null, [:]], "a": ["é/🍐": "\"\\\n\0"], "": []])
}

@Test func aKeyIsSetInItsPlace() {
  var json: JSON = ["b": 1, "a": 2, "c": 3]
  (json["b"], json["a"], json["d"]) = (4, nil, 5)
  #expect(json == ["b": 4, "c": 3, "d": 5])
}

@Test(arguments: ["", "{", "[1,]", "1 2", String(repeating: "[", count: 100_000)])
func textThatIsNotJSONIsRefused(_ text: String) {
  #expect(throws: PomonaError.self) { try JSON(parsing: text) }
}
