// Waits for Core AI's asynchronous API, because ExecuTorch's `execute` is synchronous.

import Dispatch

/// It has threads of its own, so the work goes on even if every thread of Swift's pool is waiting for it. Core AI's
/// child tasks inherit it, and must be able to run side by side.
final class Waiter: TaskExecutor {
  private let queue = DispatchQueue(label: "pomona.coreai", qos: .userInitiated, attributes: .concurrent)

  private final class Errand<Success>: @unchecked Sendable {  // The semaphore hands it from one thread to the other.
    let work: () async throws -> Success
    let done = DispatchSemaphore(value: 0)
    var result: Result<Success, any Error>?

    init(_ work: @escaping () async throws -> Success) { self.work = work }
  }

  func enqueue(_ job: consuming ExecutorJob) {
    let job = UnownedJob(job)
    queue.async { job.runSynchronously(on: self.asUnownedTaskExecutor()) }
  }

  func wait<Success: Sendable>(for work: @escaping () async throws -> Success) throws -> Success {
    let errand = Errand(work)
    Task.detached(executorPreference: self, priority: .userInitiated) {
      do { errand.result = .success(try await errand.work()) } catch { errand.result = .failure(error) }
      errand.done.signal()
    }
    errand.done.wait()
    return try errand.result!.get()
  }
}
