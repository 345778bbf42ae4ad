// Fills one reply from the server's stream. A reply that already has text is continued.

import { streamChat } from "./api.js";
import { hasText, historyOf } from "./conversation.js";
import { systemPrompt } from "./settings.js";

function assistantMessage(reply) {
  return { role: "assistant", content: reply.answer.text, reasoning_content: reply.reasoning.text || undefined };
}

function chatFields(conversation, turn, reply) {
  const messages = systemPrompt().trim() ? [{ role: "system", content: systemPrompt() }] : [];
  for (const earlier of historyOf(conversation, turn)) {
    messages.push({ role: "user", content: earlier.question }, assistantMessage(earlier.replies[earlier.chosen]));
  }
  messages.push({ role: "user", content: turn.question });
  if (!hasText(reply)) return { messages };
  messages.push(assistantMessage(reply));
  return { messages, continue_final_message: reply.answer.text ? "content" : "reasoning_content" };
}

function append(part, text, loops) {
  if (!text) return;
  part.text += text;
  part.tokens.push([text.length, loops]);
}

/** `onProgress` is called whenever the reply has grown. */
export async function generate(conversation, turn, reply, options, signal, onProgress) {
  const body = { ...options, ...chatFields(conversation, turn, reply), loops: reply.loops };
  const sentAt = performance.now();
  let lastTokenAt = null;
  let loops = reply.loops; // text that was held back comes at the end, with no token of its own
  let finishReason = null;
  for await (const events of streamChat(body, signal)) {
    const now = performance.now();
    const countBefore = reply.tokenCount;
    for (const { choices: [choice], model, usage } of events) {
      reply.model = model;
      if (usage) reply.contextTokens = usage.total_tokens;
      if (!choice) continue;
      for (loops of choice.loops) {
        reply.tokenCount += 1;
        reply.loopCount += loops;
      }
      append(reply.reasoning, choice.delta.reasoning_content, loops);
      append(reply.answer, choice.delta.content, loops);
      finishReason = choice.finish_reason ?? finishReason;
    }
    if (reply.tokenCount === countBefore) continue;
    // The first tokens waited for the prompt to be read, so the speed is that of the later ones.
    if (lastTokenAt === null) {
      reply.firstTokenSeconds ??= (now - sentAt) / 1000;
    } else {
      reply.timedTokens += reply.tokenCount - countBefore;
      reply.timedSeconds += (now - lastTokenAt) / 1000;
    }
    lastTokenAt = now;
    onProgress();
  }
  reply.status = finishReason === "length" ? "limit" : "done";
}
