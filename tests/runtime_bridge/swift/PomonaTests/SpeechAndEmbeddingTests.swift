import Foundation
import Pomona
import Synchronization
import Testing

@Test(arguments: TextCase.named("whisper"))
func aLongRecordingHasPythonsSegments(_ saved: TextCase) async throws {
  let model = try await saved.load()
  let seen = Mutex<[Transcription.Segment]>([])
  let heard = try await model.transcribe(saved.samples()) { segment in seen.withLock { $0.append(segment) } }
  #expect(heard == saved.heard)
  #expect(seen.withLock { $0 } == heard.segments)
  #expect(model.samplingRate == 16000)
}

@Test(arguments: TextCase.named("whisper_mlx"))
func aTranscriptionTakesALanguageAndCanBeCancelled(_ saved: TextCase) async throws {
  let (model, samples) = (try await saved.load(), try saved.samples())
  #expect(try await model.transcribe(Array(samples[..<8000]), language: "German").language == "de")
  #expect(await message { try await model.transcribe(samples, language: "Elvish") }.contains("Elvish"))
  let (segments, arrival) = AsyncStream.makeStream(of: Transcription.Segment.self)
  let task = Task {
    try await model.transcribe(Array(repeatElement(samples, count: 20).joined())) { arrival.yield($0) }
  }
  for await _ in segments { break }
  task.cancel()
  await #expect(throws: CancellationError.self) { try await task.value }
}

#if canImport(AVFoundation)
  import AVFoundation

  @Test(arguments: TextCase.named("whisper_mlx"), [16000.0, 48000])
  func anAudioFileIsReadAtAnyRate(_ saved: TextCase, rate: Double) async throws {
    let (samples, url) = (try saved.samples(), try scratch().appending(path: "speech.caf"))
    let format = try #require(AVAudioFormat(standardFormatWithSampleRate: rate, channels: 1))
    let buffer = try #require(AVAudioPCMBuffer(pcmFormat: format, frameCapacity: AVAudioFrameCount(samples.count)))
    buffer.frameLength = buffer.frameCapacity
    buffer.floatChannelData![0].update(from: samples, count: samples.count)
    let file = try AVAudioFile(forWriting: url, settings: format.settings)
    try file.write(from: buffer)
    file.close()
    let heard = try await saved.load().transcribe(contentsOf: url)
    #expect(abs(heard.seconds - Double(samples.count) / rate) < 0.01)
    #expect(rate != 16000 || heard == saved.heard)
  }
#endif

private func expectClose(_ actual: [[Float]], _ expected: [[Float]]) {
  #expect(actual.map(\.count) == expected.map(\.count))
  #expect(zip(actual.joined(), expected.joined()).allSatisfy { abs($0 - $1) <= 1e-5 })
}

@Test(arguments: TextCase.named("embed"))
func embeddingsArePythons(_ saved: TextCase) async throws {
  expectClose(try await saved.load().embed(TextCase.all.texts), saved.embeddings!)
}

@Test(arguments: TextCase.named("embed_mlx"))
func anyNumberOfTextsKeepsItsOrderAndTakesAPrompt(_ saved: TextCase) async throws {
  let (model, places) = (try await saved.load(), (0..<300).map { $0 % 3 })
  expectClose(try await model.embed(places.map { TextCase.all.texts[$0] }), places.map { saved.embeddings![$0] })
  #expect(try await model.embed([]) == [])
  let prompted = try await model.embed(["query: a pear"])
  expectClose(try await model.embed(["a pear"], prompt: "query: "), prompted)
  expectClose(try await model.embed(["a pear"], promptName: "query"), prompted)
}
