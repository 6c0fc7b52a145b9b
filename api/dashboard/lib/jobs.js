// Facts about a job that several pages need.
// The API generates this module from what each algorithm declares (api/routes/dashboard.py).
import { ALGORITHMS } from "./algorithms.js";

export const ENDED = ["succeeded", "failed", "cancelled"];
export const UNFINISHED = ["validating", "waiting", "queued", "running", "paused"];

export const hasEnded = (job) => ENDED.includes(job.status);
/** Whether a job's count of steps goes up in this stage. */
export const takesSteps = (stage) => ["training", "predicting"].includes(stage);
export const shortId = (id) => id.replace(/^((?:job|ckpt|file)-[0-9a-f]{8})[0-9a-f]+$/, "$1");
export const titleOf = (job) => job.name ?? shortId(job.id);
/** What an algorithm declares. A draft may hold an unknown name, which is shown like training. */
export const declaredBy = (name) =>
  Object.hasOwn(ALGORITHMS, name)
    ? ALGORITHMS[name]
    : { title: name, trains: true, mainData: "train" };
export const algorithmName = (name) => declaredBy(name).title;

/** A folder goes by its last part, and a job or a checkpoint by the start of its id. */
export const modelName = (model) =>
  model.startsWith("/") ? model.split("/").findLast(Boolean) : shortId(model);

export const trains = (job) => declaredBy(job.spec.algorithm.name).trains;
/** Whether a model with this head is a reward model or a classifier, and so writes no text. */
export const scoresSequences = (head) => ["score", "labels"].includes(head);
export const writesText = (job) => job.plan != null && !scoresSequences(job.plan.start.head);
export const isClassifier = (job) => job.plan?.start.head === "labels";
export const isJudged = (job) => declaredBy(job.spec.algorithm.name).comparesModels;
export const makesModel = (job) => declaredBy(job.spec.algorithm.name).makesModel;
export const answersRows = (job) => declaredBy(job.spec.algorithm.name).answersRows;
/** The name of the kind of job that answers rows. */
export const PREDICTING = Object.keys(ALGORITHMS).find((name) => ALGORITHMS[name].answersRows);
export const hasModel = (job) => job.status === "succeeded" && makesModel(job);

export function methodOf(job) {
  const { algorithm, lora, quantization } = job.spec;
  const weights = lora ? (quantization ? "QLoRA" : "LoRA") : "all weights";
  return algorithmName(algorithm.name) + (trains(job) ? ` · ${weights}` : "");
}

/** The latest held-out figure that says most about the job. */
export function headline({ progress }) {
  const name = ["reward", "accuracy", "loss"].find((each) => progress[`eval_${each}`] != null);
  return name && { name, value: progress[`eval_${name}`] };
}

/** A job's title, with its id if another of `jobs` has the same name. */
export function distinctTitle(job, jobs) {
  const isShared = job.name && jobs.some(({ id, name }) => id !== job.id && name === job.name);
  return isShared ? `${job.name} (${shortId(job.id)})` : titleOf(job);
}
