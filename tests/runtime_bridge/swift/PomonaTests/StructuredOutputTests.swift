import Foundation
import Pomona
import Testing

/// A file with the requests that structured_cases.py has written for it.
struct StructuredCase: Decodable, CustomTestStringConvertible {
  let file: String
  let requests: [Request]

  struct Request: Decodable {
    let name: String
    let script: Script?
    let json: String  // The parts whose key order matters.
    let answer: Answer
  }

  /// What a scripted model is to say.
  struct Script: Decodable {
    let start: Int
    let tokens: [Int]
  }

  static let all: [StructuredCase] = saved("structured.json")
  static func named(_ name: String) -> [StructuredCase] { all.filter { $0.file.hasPrefix(name) } }

  var testDescription: String { file }

  func load(_ script: Script? = nil) async throws -> Model {
    provideGrammarLibrary()
    let model = try await Model.load(folder.appending(path: file), tokenizer: testTokenizer)
    if let script {
      let rest = Array(repeating: -1, count: 4096 - script.start - script.tokens.count)
      try await model.run(
        "load", inputs: ["script": Tensor(Array(repeating: -1, count: script.start) + script.tokens + rest)])
    }
    return model
  }
}

extension GenerationOptions {
  /// From Python's.
  fileprivate init(_ json: JSON) throws {
    self.init(
      maxTokens: try json["max_tokens"]?.decode(), temperature: try json["temperature"]?.decode(),
      seed: try json["seed"]?.decode(), logitBias: try json["logit_bias"]?.decode() ?? [:], schema: json["schema"],
      regex: json["regex"]?.string, tools: json["tools"]?.elements.map(Tool.init(json:)) ?? [],
      toolChoice: json["tool_choice"]?.string.map(ToolChoice.named), chatTemplateKwargs: json["chat_template_kwargs"])
  }
}

@Test(arguments: StructuredCase.all)
func schemasAndToolsGivePythonsAnswers(_ saved: StructuredCase) async throws {
  let shared = try await saved.load()
  for request in saved.requests {
    let (model, json) = (
      request.script == nil ? shared : try await saved.load(request.script), try JSON(parsing: request.json)
    )
    let messages = json["messages"]!.elements.map { Message(json: $0) }
    let answer = try await model.generate(messages, options: GenerationOptions(json["options"]!))
    request.answer.expect(answer, "\(request.name)")
    #expect(answer.parsed ?? .null == json["parsed"], "\(request.name)")
    let calls = answer.toolCalls.map { call -> JSON in
      ["id": .string(call.id), "name": .string(call.name), "arguments": call.arguments]
    }
    #expect(.array(calls) == json["calls"], "\(request.name)")
  }
}

private struct Note: Decodable {
  let title: String
  let priority: Int

  static let schema: JSON = [
    "type": "object",
    "properties": [
      "title": ["enum": ["Äpfel", "Birnen"]], "priority": ["type": "integer", "minimum": 1, "maximum": 3],
    ],
    "required": ["title", "priority"],
  ]
}

@Test(arguments: StructuredCase.named("chat"))
func anAnswerDecodesIntoTheAppsTypeUnlessItIsCutShort(_ saved: StructuredCase) async throws {
  let chat = Chat(try await saved.load())
  let note = try await chat.send("File this.", schema: Note.schema, as: Note.self)
  #expect(["Äpfel", "Birnen"].contains(note.title) && (1...3).contains(note.priority))
  #expect(try JSON(parsing: chat.messages[1].content).members.map(\.key) == ["title", "priority"])
  let short = await message {
    try await chat.send("Again.", schema: Note.schema, as: Note.self, options: .init(maxTokens: 3))
  }
  #expect(short.contains("cut short by max tokens"))
  #expect(
    await message { try await chat.send("Again.", options: .init(schema: ["uniqueItems": true])) }.contains(
      "uniqueItems"))
}

@Test(arguments: StructuredCase.named("tools_mistral"))
func aChatKeepsItsToolsItsCallsAndTheirResults(_ saved: StructuredCase) async throws {
  let request = try #require(saved.requests.first { $0.name == "call" })
  let json = try JSON(parsing: request.json)
  let tools = json["options"]!["tools"]!.elements.map { $0["function"]! }.map {
    Tool(name: $0["name"]!.string!, description: $0["description"]!.string!, parameters: $0["parameters"]!)
  }
  let chat = Chat(try await saved.load(request.script), options: GenerationOptions(tools: tools))
  let asked = try await chat.send(json["messages"]!.elements.map { Message(json: $0) })
  #expect(asked.toolCalls.map(\.name) == ["weather"] && asked.text == "")
  let answer = try await chat.send([.tool("noon")], options: .init(maxTokens: 5, toolChoice: .never))
  #expect(answer.toolCalls == [] && answer.tokens.count <= 5)
  #expect(chat.messages.map(\.role) == ["user", "assistant", "tool", "assistant"] && chat.messages[1] == asked.message)
  #expect(await message { try await chat.send("Go on.", options: .init(continueFinalMessage: true)) }.contains("Chat"))
}
