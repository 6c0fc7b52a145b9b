import { ApiError, eventBatches, request } from "./api.js";

/**
 * Streams one completion, calling `onText` with all of its text and reasoning so far.
 * @returns {Promise<string>} Why it ended.
 */
export async function streamAnswer(body, onText, signal) {
  const options = { method: "POST", body: { ...body, stream: true }, signal };
  let text = "";
  let reasoning = "";
  let reason;
  const response = await request("chat/completions", options);
  try {
    for await (const batch of eventBatches(response)) {
      for (const data of batch) {
        if (data === "[DONE]") return reason;
        const { error, choices } = JSON.parse(data);
        if (error) throw new ApiError(error);
        text += choices[0].delta.content ?? "";
        reasoning += choices[0].delta.reasoning_content ?? "";
        reason = choices[0].finish_reason;
        onText(text, reasoning);
      }
    }
  } catch (error) {
    if (!(error instanceof TypeError)) throw error; // which is how fetch tells of a lost connection
  }
  throw new Error("The answer broke off. Send it again.");
}

/**
 * Returns the messages to send to one of the two models, without turns that it failed to complete.
 * The system message is sent even if empty, or a job would get the one that it was trained with.
 */
export function messagesFor(side, system, turns, prompt, images) {
  const answered = turns.filter(
    ({ answers }) => answers[side]?.text.trim() && !answers[side].error,
  );
  return [
    { role: "system", content: system.trim() && system },
    ...answered.flatMap((turn) => [
      { role: "user", content: contentOf(turn.prompt, turn.images) },
      { role: "assistant", content: turn.answers[side].text },
    ]),
    { role: "user", content: contentOf(prompt, images) },
  ];
}

function contentOf(text, images) {
  if (!images.length) return text;
  const parts = images.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return [...parts, { type: "text", text }];
}
