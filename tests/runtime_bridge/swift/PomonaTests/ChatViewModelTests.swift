import ChatViewModel
import Foundation
import Observation
import Pomona
import Testing

@MainActor
private func loaded(options: GenerationOptions) async -> ChatViewModel {
  let app = ChatViewModel(options: options)
  await app.load(TextCase.named("chat_mlx")[0].url, tokenizer: testTokenizer)
  app.input = prompts[0]
  return app
}

@MainActor @Test func theAppShowsTheAnswer() async throws {
  let app = await loaded(options: greedy)
  await confirmation("The view is told to update") { updated in
    withObservationTracking {
      _ = app.messages
    } onChange: {
      updated()
    }
    await app.send()
  }
  let expected = try await TextCase.named("chat_mlx")[0].load().generate([.user(prompts[0])], options: greedy)
  #expect(app.messages == [.user(prompts[0]), expected.message])
  #expect(app.input == "" && !app.canSend && !app.isAnswering && app.error == nil)
}

@MainActor @Test func theStopButtonKeepsTheAnswerSoFar() async {
  let app = await loaded(options: endless)
  let sending = Task { await app.send() }
  while app.messages.last?.content.isEmpty ?? true, app.error == nil { await Task.yield() }
  #expect(app.isAnswering)
  await app.stop()
  await sending.value
  #expect(!app.isAnswering && app.error == nil && (1..<endless.maxTokens!).contains(app.messages[1].content.count))
}

@MainActor @Test func theAppShowsAnErrorAndKeepsTheUsersText() async {
  let app = await loaded(options: GenerationOptions(maxTokens: 0))
  await app.send()
  #expect(app.error?.hasPrefix("max_tokens") == true && app.messages == [] && app.input == prompts[0])
  await app.load(folder.appending(path: "missing.pte"))
  #expect(app.error?.hasSuffix("there is no such file.") == true && !app.isLoading)
}
