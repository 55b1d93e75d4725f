// Reads audio files, on Apple systems.

#if canImport(AVFoundation)
  @preconcurrency import AVFoundation

  extension Model {
    /// Transcribes a file that Core Audio decodes, such as WAV, MP3, M4A or FLAC, of any rate, channel count and length.
    public func transcribe(
      contentsOf url: URL, language: String? = nil, onSegment: (@Sendable (Transcription.Segment) -> Void)? = nil
    ) async throws -> Transcription {
      guard let rate = samplingRate else { throw PomonaError("\(name) is not a Whisper model.") }
      let samples = try await DispatchQueue.modelQueue().runUnlessCancelled {
        do {
          return try readAudio(url, rate: Double(rate))
        } catch {
          throw PomonaError("\(url.path) cannot be read as audio: \(error.localizedDescription)")
        }
      }
      return try await transcribe(samples, language: language, onSegment: onSegment)
    }
  }

  /// Mono samples at `rate`. It converts a block at a time, so only the result is ever in memory.
  private func readAudio(_ url: URL, rate: Double) throws -> [Float] {
    let blockSize: AVAudioFrameCount = 65536
    let file = try AVAudioFile(forReading: url)
    guard let mono = AVAudioFormat(standardFormatWithSampleRate: rate, channels: 1),
      let converter = AVAudioConverter(from: file.processingFormat, to: mono),
      let input = AVAudioPCMBuffer(pcmFormat: file.processingFormat, frameCapacity: blockSize),
      let output = AVAudioPCMBuffer(pcmFormat: mono, frameCapacity: blockSize)
    else { throw PomonaError("its format cannot be converted.") }
    converter.downmix = true  // Otherwise it keeps only the first channel.

    nonisolated(unsafe) var readFailure: (any Error)?  // The converter calls its block before it returns.
    var samples: [Float] = []
    while true {
      var failure: NSError?
      let status = converter.convert(to: output, error: &failure) { _, inputStatus in
        input.frameLength = 0
        do {
          if file.framePosition < file.length { try file.read(into: input) }
        } catch {
          readFailure = error
        }
        inputStatus.pointee = input.frameLength > 0 ? .haveData : .endOfStream
        return input.frameLength > 0 ? input : nil
      }
      if let readFailure { throw readFailure }
      if let failure { throw failure }
      samples += UnsafeBufferPointer(start: output.floatChannelData?[0], count: Int(output.frameLength))
      if status != .haveData { return samples }
    }
  }
#endif
