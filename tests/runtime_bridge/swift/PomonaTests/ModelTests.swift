import Foundation
import Pomona
import StockModule
import Testing

let hasCoreAI = Case.all.contains { !$0.assets.isEmpty }

func message(of work: () async throws -> Any) async -> String {
  await #expect(throws: PomonaError.self) { _ = try await work() }?.description ?? ""
}

func scratch() throws -> URL {
  let made = folder.appending(path: "a folder; \(UUID())")
  try FileManager.default.createDirectory(at: made, withIntermediateDirectories: true)
  return made
}

@Test(arguments: Case.all)
func aFileGivesEagersResultsAndPythonsErrors(_ saved: Case) async throws {
  let model = try await Model.load(saved.url)
  #expect(model.assets == saved.assets)
  for call in saved.calls { try await call.check(on: model) }
}

@Test(arguments: Case.named("language"))
func aForkCarriesOnFromItsOwnCopyOfTheState(_ saved: Case) async throws {
  let model = try await Model.load(saved.url)
  try await saved.calls[0].check(on: model)
  let forked = try await model.fork()
  try await model.reset()
  try await saved.calls[1].check(on: forked)
  for call in saved.calls { try await call.check(on: model) }
}

@Test(arguments: Case.named("language"))
func tasksAtOnceEachGetTheirOwnResults(_ saved: Case) async throws {
  let first = try await Model.load(saved.url)
  let models = [first, try await first.fork(), try await Model.load(saved.url), try await Model.load(saved.url)]
  try await withThrowingDiscardingTaskGroup { group in
    for model in models {
      group.addTask { for call in saved.calls { try await call.check(on: model) } }
    }
  }
}

@Test(arguments: Case.named("encoder"))
func tasksAtOnceShareAModel(_ saved: Case) async throws {
  let model = try await Model.load(saved.url)
  try await withThrowingDiscardingTaskGroup { group in
    for call in saved.calls + saved.calls { group.addTask { try await call.check(on: model) } }
  }
}

@Test(arguments: Case.named("encoder"))
func inputsGoByNameOrByPlace(_ saved: Case) async throws {
  let (model, call) = (try await Model.load(saved.url), saved.calls[0])
  let (ids, mask) = (try call.inputs["ids"]!.tensor(), try call.inputs["mask"]!.tensor())
  try call.outputs["pooled"]!.expect(await model(ids, mask).tensor("pooled"))
  #expect(await message { try await model(ids) } == "forward takes 2 input(s) (ids, mask), got 1.")
  #expect(await message { try await model.run(inputs: ["ids": ids, "musk": mask]) }.hasSuffix("got ids, musk."))
  #expect(await message { try await model.run("decode") }.hasSuffix("no method 'decode'. It has: forward."))
  #expect(await message { try await model(ids, mask).tensor("logits") }.contains("There are: hidden, pooled"))
}

@Test(arguments: Case.named("formats").filter { $0.file.contains("sidecar") })
func sidecarsElsewhereAreFoundByOption(_ saved: Case) async throws {
  let alone = try scratch().appending(path: "model.pte")
  try FileManager.default.copyItem(at: saved.url, to: alone)
  #expect(await message { try await Model.load(alone) }.contains("is not in"))
  try await saved.calls[0].check(on: Model.load(alone, sidecarDirectory: saved.url.deletingLastPathComponent()))
}

@Test(arguments: Case.named("encoder"))
func aDamagedFileIsNamedWithItsCause(_ saved: Case) async throws {
  let (whole, file) = (try Data(contentsOf: saved.url), try scratch().appending(path: "model.pte"))
  #expect(await message { try await Model.load(file) } == "\(file.path): there is no such file.")
  let payload = try #require(whole.firstRange(of: Data((saved.assets.isEmpty ? "PMLX" : "PCAI").utf8)))
  let flipped = [payload.lowerBound + 40, whole.count - 8].map { place in
    var data = whole
    data[place] ^= 1
    return (data, "checksum")
  }
  for (data, cause) in flipped + [(whole.prefix(whole.count / 2), "truncated"), (Data("text".utf8), "no .pte file")] {
    try data.write(to: file)
    let said = await message { try await Model.load(file) }
    #expect(said.hasPrefix(file.path) && said.contains(cause))
  }
}

/// It blocks a thread of Swift's pool, as an app's task might.
@Test(.enabled(if: hasCoreAI))
func executorchsOwnModuleRunsAFileWithItsState() throws {
  try registerBackends()
  let saved = Case.named("formats/coreai_v3.pte")[0]
  var (ids, result) = (
    try saved.calls[0].inputs["inputs_0"]!.tensor().scalars(as: Int64.self), [Float](repeating: 0, count: 3)
  )
  try #require(run_twice_in_module(saved.url.path, &ids, &result))
  try saved.calls[1].outputs["0"]!.expect(Tensor(result))
}

@Test func aTensorKeepsItsElementsAndRefusesAWrongShapeOrType() throws {
  #expect(try Tensor([1, 2, 3, 4], shape: [2, 2]).scalars(as: Int64.self) == [1, 2, 3, 4])
  #expect(try Tensor([Float16(1.5), -2]).floats() == [1.5, -2])
  #expect(try Tensor(bytes: Data([0xc0, 0x3f]), dtype: .bfloat16, shape: []).floats() == [1.5])
  #expect(try Tensor([Float](), shape: [0, 3]).floats() == [])
  #expect(throws: PomonaError.self) { try Tensor([1, 2, 3], shape: [2, 2]) }
  #expect(throws: PomonaError.self) { try Tensor([1, 2], shape: [-1, -2]) }
  #expect(throws: PomonaError.self) { try Tensor([1, 2]).floats() }
}
