/** Translates between the public types and the protobuf messages. */

import { status } from "@grpc/grpc-js";

import { GtaError } from "./errors.js";
import * as wire from "./generated/gta/v1/generation.js";
import type { Chunk, FinishReason, GateOptions, Request } from "./types.js";

const FINISH_REASONS: Partial<Record<wire.FinishReason, FinishReason>> = {
  [wire.FinishReason.FINISH_REASON_STOP]: "stop",
  [wire.FinishReason.FINISH_REASON_LENGTH]: "length",
  [wire.FinishReason.FINISH_REASON_CONTENT_FILTER]: "content_filter",
};

export function generateRequest(request: Request): wire.GenerateRequest {
  const { prompt = "", messages, seed, stop = [], signal, timeoutMs, ...options } = request;
  const unknown = Object.keys(options).find((name) => !(name in wire.Options.create()));
  if (unknown) throw new TypeError(`there is no option ${unknown}`);
  if (messages?.length === 0) throw new GtaError(status.INVALID_ARGUMENT, "messages: give at least one");
  return {
    prompt,
    messages: messages ?? [],
    options: { ...options, stop: [stop].flat(), seed: seed === undefined ? seed : BigInt(seed) },
  };
}

export async function* guardRequests(
  texts: Iterable<string | null | undefined> | AsyncIterable<string | null | undefined>,
  { context = "", threshold }: GateOptions,
): AsyncGenerator<wire.GuardRequest> {
  yield { text: "", context, threshold };
  let held = ""; // half of a character, which has no UTF-8 form
  for await (const piece of texts) {
    const text = held + (piece ?? "");
    held = /[\ud800-\udbff]$/.test(text) ? text.slice(-1) : "";
    yield { text: text.slice(0, text.length - held.length), context: "" };
  }
}

export function chunk(message: wire.GenerateResponse | wire.GuardResponse): Chunk {
  return { ...message, finishReason: FINISH_REASONS[message.finishReason] };
}
