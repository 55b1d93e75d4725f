import Foundation
import Pomona
import Synchronization
import Testing

@Test(arguments: TextCase.named("chat", "translate"))
func anAnswerIsPythonsWholeOrInPieces(_ saved: TextCase) async throws {
  let model = try await saved.load()
  for (name, options) in namedOptions {
    let expected = try #require(saved.answers?[name])
    expected.expect(try await model.generate(prompts[1], options: options))
    let stream = model.stream(prompts[1], options: options)
    #expect(stream.result == nil)
    let pieces = try await stream.reduce(into: []) { $0.append($1) }
    #expect(pieces.joined() == expected.text && !pieces.contains(""))
    expected.expect(try #require(stream.result))
  }
}

@Test(arguments: TextCase.named("chat"))
func aChatHasPythonsTurnsAndPrefillsOnlyWhatIsNew(_ saved: TextCase) async throws {
  let chat = Chat(try await saved.load(), system: "Be brief.")
  for (prompt, expected) in zip(prompts, saved.turns!) {
    let answer = try await chat.send(prompt, options: greedy)
    expected.expect(answer)
    #expect(answer.reusedTokens == expected.reusedTokens && answer.passes == expected.passes)
    #expect(chat.messages.suffix(2) == [.user(prompt), .assistant(answer.text)])
  }
  #expect(chat.messages.count == 7 && saved.turns![2].reusedTokens > 0)
}

@Test(arguments: TextCase.named("chat"))
func aSavedConversationCarriesOn(_ saved: TextCase) async throws {
  let model = try await saved.load()
  let (first, second) = (Chat(model, system: "Be brief."), Chat(model))
  try await first.send(prompts[0], options: greedy)
  second.messages = try JSONDecoder().decode([Message].self, from: JSONEncoder().encode(first.messages))
  saved.turns![1].expect(try await model.generate(second.messages + [.user(prompts[1])], options: greedy))
  saved.turns![1].expect(try await second.send(prompts[1], options: greedy))
}

@Test(arguments: TextCase.named("chat"))
func aStopStringEndsTheTextBeforeIt(_ saved: TextCase) async throws {
  let model = try await saved.load()
  var options = endless
  options.maxTokens = 1
  let letter = try await model.generate(prompts[0], options: options).text
  (options.maxTokens, options.stop) = (9, [letter + letter + letter])
  let answer = try await model.generate(prompts[0], options: options)
  #expect(answer.text == "" && answer.tokens.count == 3 && answer.stoppedBy == .stopString)
}

@Test(arguments: TextCase.named("chat_mlx"))
func aDraftModelSavesForwardPassesAndChangesNoToken(_ saved: TextCase) async throws {
  let options = GenerationOptions(maxTokens: 12, temperature: 0, draft: try await saved.load(), numDraftTokens: 4)
  let answer = try await saved.load().generate(prompts[1], options: options)
  saved.answers!["greedy"]!.expect(answer)
  #expect(answer.passes < answer.tokens.count / 2)
}

/// Lets a test act in the middle of an `endless` answer, however its threads are scheduled.
private struct WatchedTokenizer: Tokenizer {
  let inner: any Tokenizer
  let onLetter: @Sendable () -> Void

  func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int] {
    try inner.encode(text, addSpecialTokens: addSpecialTokens)
  }
  func decode(_ tokens: [Int]) throws -> String {
    if tokens.suffix(2) == [70, 70] { onLetter() }
    return try inner.decode(tokens)
  }
  func renderChatTemplate(variables: JSON) throws -> String { try inner.renderChatTemplate(variables: variables) }
}

@Test(arguments: TextCase.named("chat"))
func cancellingTheTaskStopsAnAnswerAndKeepsItsStart(_ saved: TextCase) async throws {
  let doomed = Mutex<Task<Generation, any Error>?>(nil)
  let watched: TokenizerLoader = { stored in
    WatchedTokenizer(inner: try testTokenizer(stored)) { doomed.withLock { $0.take() }?.cancel() }
  }
  let chat = Chat(try await Model.load(saved.url, tokenizer: watched))
  let streaming = Task {
    for try await _ in chat.stream(prompts[0], options: endless) { withUnsafeCurrentTask { $0!.cancel() } }
  }
  await #expect(throws: CancellationError.self) { try await streaming.value }
  #expect(chat.messages.map(\.role) == ["user", "assistant"] && chat.messages[1].content.count == 1)

  let sending = doomed.withLock {
    $0 = Task { try await chat.send(prompts[1], options: endless) }
    return $0!
  }
  await #expect(throws: CancellationError.self) { try await sending.value }
  #expect(chat.messages.count == 4)
  #expect(try await chat.send(prompts[0], options: greedy).reusedTokens > 0)
}

@Test(arguments: TextCase.named("chat"))
func aNewTurnTakesOverFromAStreamThatWasLeft(_ saved: TextCase) async throws {
  let chat = Chat(try await saved.load())
  let left = chat.stream(prompts[0], options: endless)
  let piece = try await left.makeAsyncIterator().next()
  #expect(try await chat.send(prompts[1], options: greedy).reusedTokens > 0)
  await #expect(throws: CancellationError.self) { try await left.finish() }
  #expect(chat.messages.count == 4 && chat.messages[1].content == piece)
}

@Test(arguments: TextCase.named("chat"))
func tasksAtOnceEachGetTheirOwnAnswer(_ saved: TextCase) async throws {
  let model = try await saved.load()
  let (shared, forked) = (Chat(model), try await model.fork())
  try await withThrowingDiscardingTaskGroup { group in
    for (name, options) in namedOptions {
      let expected = saved.answers![name]!
      group.addTask { expected.expect(try await forked.generate(prompts[1], options: options)) }
      group.addTask {
        let text = try await model.stream(prompts[1], options: options).reduce("", +)
        #expect(text == expected.text)
      }
      group.addTask {
        saved.turns![0].expect(try await Chat(model, system: "Be brief.").send(prompts[0], options: greedy))
      }
      group.addTask { try await shared.send(name, options: greedy) }
    }
  }
  #expect(shared.messages.count == 2 * namedOptions.count)
}

@Test(arguments: TextCase.named("chat_mlx"))
func badInputIsNamedAndLeavesTheHistoryAsItWas(_ saved: TextCase) async throws {
  let model = try await saved.load()
  let chat = Chat(model, system: "Be brief.")
  #expect(await message { try await chat.send("Hi", options: .init(maxTokens: 0)) }.hasPrefix("max_tokens must be"))
  #expect(await message { try await chat.send("Hi", options: .init(topP: .nan)) }.hasPrefix("top_p must be"))
  #expect(await message { try await chat.send(String(repeating: "x ", count: 3000)) }.contains("--max-context"))
  #expect(chat.messages == [.system("Be brief.")])
  #expect(await message { try await model.generate(tokens: []) }.contains("0 tokens"))
  #expect(await message { try await model.generate(tokens: [1_000_000]) }.contains("1000000"))
  #expect(await message { try await model.transcribe([0]) }.contains("not a Whisper model"))
  #expect(await message { try await model.embed(["Hi"]) }.contains("not a sentence-transformers model"))
  let encoder = try await Model.load(Case.named("encoder")[0].url)
  #expect(await message { try await encoder.generate(tokens: [1]) }.contains("not a language model"))
}

@Test(arguments: TextCase.named("chat_mlx"))
func withoutATokenizerAModelTakesOnlyTokenIds(_ saved: TextCase) async throws {
  let model = try await Model.load(saved.url, tokenizer: nil)
  let answer = try await model.generate(tokens: [5, 9], options: greedy)
  #expect(
    try await saved.load().generate(tokens: [5, 9], options: greedy).tokens == answer.tokens && answer.text == "")
  #expect(await message { try await model.generate("Hi") }.contains("tokenizer"))
  #expect(await message { try await Chat(model).send("Hi") }.contains("tokenizer"))
}

/// A tokenizer that is wrong on accents.
private struct ASCIIOnly: Tokenizer {
  let right: any Tokenizer

  func encode(_ text: String, addSpecialTokens: Bool) throws -> [Int] {
    try right.encode(text.filter(\.isASCII), addSpecialTokens: addSpecialTokens)
  }
  func decode(_ tokens: [Int]) throws -> String { try right.decode(tokens) }
  func renderChatTemplate(variables: JSON) throws -> String { try right.renderChatTemplate(variables: variables) }
}

@Test(arguments: TextCase.named("chat_mlx", "embed_mlx"))
func aTokenizerThatDisagreesWithPythonsIsAnErrorAtLoad(_ saved: TextCase) async throws {
  let said = await message { try await Model.load(saved.url) { ASCIIOnly(right: try testTokenizer($0)) } }
  #expect(said.contains(saved.file) && said.contains("tokenizer disagrees"))
}
