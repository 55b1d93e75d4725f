import Foundation
import Pomona
import Testing

/// Those of text_cases.py.
private let onlyBytes = GenerationOptions(
  maxTokens: 12, temperature: 0, speculate: false,
  logitBias: Dictionary(uniqueKeysWithValues: (257..<448).map { ($0, -100) }))

extension TextCase {
  /// As text_cases.py has drawn it.
  fileprivate func image() throws -> ImageInput {
    ImageInput(
      pixels: try Data(contentsOf: url.deletingPathExtension().appendingPathExtension("rgb")), width: 50, height: 40)
  }
}

@Test(arguments: TextCase.named("vision"))
func aChatAboutAnImageHasPythonsTurnsAndCanBeSaved(_ saved: TextCase) async throws {
  let model = try await saved.load()
  let (chat, restored) = (Chat(model), Chat(model))
  saved.turns![0].expect(try await chat.send(prompts[0], images: [saved.image()], options: onlyBytes))
  restored.messages = try JSONDecoder().decode([Message].self, from: JSONEncoder().encode(chat.messages))
  #expect(restored.messages == chat.messages && chat.messages[0].content == prompts[0])
  let second = try await chat.send(prompts[1], options: onlyBytes)
  saved.turns![1].expect(second)
  #expect(second.reusedTokens == saved.turns![1].reusedTokens)
  saved.turns![1].expect(try await restored.send(prompts[1], options: onlyBytes))
}

@Test(arguments: TextCase.named("vision_mlx"))
func anImageMayHaveAFourthByteButNotAWrongSize(_ saved: TextCase) async throws {
  let (model, rgb) = (try await saved.load(), try saved.image().pixels)
  func answer(_ model: Model, _ pixels: Data) async throws -> Generation {
    try await model.generate(
      [.user(prompts[0], images: [ImageInput(pixels: pixels, width: 50, height: 40)])], options: onlyBytes)
  }
  let padded = stride(from: 0, to: rgb.count, by: 3).flatMap { rgb[$0..<$0 + 3] + [7] }
  saved.turns![0].expect(try await answer(model, Data(padded)))
  #expect(await message { try await answer(model, rgb.dropLast()) }.contains("do not make an RGB image of 50 by 40"))
  #expect(await message { try await answer(TextCase.named("chat_mlx")[0].load(), rgb) }.contains("image"))
}
