// Speech to text with a Whisper model.

import Foundation
internal import PomonaNative

/// What a recording says, with the fields of Python's `Transcription`.
public struct Transcription: Sendable, Codable, Equatable, CustomStringConvertible {
  /// A stretch of speech. Audio that fits one window of 30 seconds is one segment.
  public struct Segment: Sendable, Codable, Equatable {
    /// In seconds.
    public let start, end: Double
    public let text: String
    /// Without timestamps.
    public let tokens: [Int]
  }

  public let text: String
  /// Its code, such as "en".
  public let language: String
  /// The length of the audio.
  public let seconds: Double
  public let segments: [Segment]

  /// The text.
  public var description: String { text }
}

extension Model {
  /// The rate of the samples that a speech model takes, which is 16,000 for Whisper. Nil for any other model.
  public var samplingRate: Int? {
    guard let engine = try? engine.get() else { return nil }
    let described = try? takeText { pomona_engine_describe(engine.pointer, $0) }.map(JSON.init(parsing:))
    return if case .int(let rate) = described?["sampling_rate"] { rate } else { nil }
  }

  /// Transcribes mono samples of any length, at `samplingRate`. Cancelling the task stops it.
  ///
  /// - Parameters:
  ///   - language: A code or a name, as in "de" or "german". By default it is detected.
  ///   - onSegment: Gets each segment as soon as it is decoded, off the main thread.
  public func transcribe(
    _ samples: [Float], language: String? = nil, onSegment: (@Sendable (Transcription.Segment) -> Void)? = nil
  ) async throws -> Transcription {
    let options: JSON = language.map { ["language": .string($0)] } ?? [:]
    let job = Job(queue: engineQueue) { _ in
      let engine = try self.engine.get()
      return try NativeStream(engines: [engine]) {
        pomona_transcribe(engine.pointer, samples, samples.count, options.description, $0)
      }
    } observe: { event in
      if case .step(let segment) = event { onSegment?(try Transcription.Segment(engineJSON: segment)) }
    }
    return try Transcription(engineJSON: await job.finish())
  }
}
