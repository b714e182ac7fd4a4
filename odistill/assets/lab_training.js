// Distillation: sample, read, compare, update. A `text` is an answer's `ids`, and one model's `logits` before each.

// Numbers from 0 to 1 that a seed repeats (the generator mulberry32).
function randomNumbers(seed) {
  return () => {
    seed = (seed + 0x6d2b79f5) | 0;
    let bits = Math.imul(seed ^ (seed >>> 15), seed | 1);
    bits ^= bits + Math.imul(bits ^ (bits >>> 7), bits | 61);
    return ((bits ^ (bits >>> 14)) >>> 0) / 2 ** 32;
  };
}

// A token drawn by its probability, or without `random` the likeliest.
function pick(logits, random) {
  if (!random) return logits.indexOf(Math.max(...logits));
  let left = random();
  const token = logSoftmax(logits).findIndex((logp) => (left -= Math.exp(logp)) < 0);
  return token < 0 ? pick(logits) : token;
}

function write(network, prompt, { end, maxTokens }, random, tape) {
  const [next, ids, logits] = [network.reader(tape), [], []];
  while (ids.at(-1) !== end && ids.length < maxTokens) {
    logits.push(next(ids.length ? ids.slice(-1) : prompt));
    ids.push(pick(logits.at(-1).value, random));
  }
  return { ids, logits };
}

function read(network, prompt, ids, tape) {
  const next = network.reader(tape);
  return { ids, logits: ids.map((_, at) => next(at ? [ids[at - 1]] : prompt)) };
}

// Each loss gives its value at one position, in nats, and its gradient in the student's logits.
function crossEntropy(student, token) {
  const studentLogp = logSoftmax(student);
  return { nats: -studentLogp[token], grad: studentLogp.map((logp, i) => Math.exp(logp) - (i === token)) };
}

function divergence(teacher, student, beta) {
  const [teacherLogp, studentLogp] = [logSoftmax(teacher), logSoftmax(student)];
  const [teacherP, studentP] = [teacherLogp, studentLogp].map((logp) => logp.map(Math.exp));
  const expect = (p, values) => p.reduce((sum, chance, i) => sum + chance * values[i], 0);
  const minus = (a, b) => a.map((value, i) => value - b[i]);
  if (beta === 0) return { nats: expect(teacherP, minus(teacherLogp, studentLogp)), grad: minus(studentP, teacherP) };

  // Reverse KL compares the student with the teacher. Between the ends, each is compared with their mixture.
  const mixed = beta === 1 ? teacherLogp : teacherP.map((p, i) => Math.log(beta * p + (1 - beta) * studentP[i]));
  const [gap, weight] = [minus(studentLogp, mixed), beta === 1 ? 1 : 1 - beta];
  const studentSide = expect(studentP, gap);
  return {
    nats: beta * expect(teacherP, minus(teacherLogp, mixed)) + weight * studentSide,
    grad: studentP.map((p, i) => weight * p * (gap[i] - studentSide)),
  };
}

// A copy of the student, and its optimiser.
class Learner {
  constructor(model) {
    this.network = new Network(model);
    this.weights = Object.values(this.network.weights);
    this.moments = this.weights.map(({ value }) => [new Float32Array(value.length), new Float32Array(value.length)]);
    this.updates = this.tokens = this.nats = 0;
  }

  // Add one answer's gradient to the weights'. `loss(logits, at)` compares at one position.
  learn(text, tape, loss) {
    text.logits.forEach((logits, at) => {
      const { nats, grad } = loss(logits.value, at);
      logits.grad.set(grad);
      this.nats += nats;
    });
    this.tokens += text.ids.length;
    while (tape.length) tape.pop()();
  }

  // Adam, on the gradient of the mean loss per token, clipped to a norm of 1. Returns that loss.
  update(rate) {
    const norm = Math.hypot(...this.weights.map(({ grad }) => Math.sqrt(dot(grad, 0, grad, 0, grad.length))));
    const scale = Math.min(1, 1 / (norm / this.tokens + 1e-6)) / this.tokens;
    const [loss, count] = [this.nats / this.tokens, ++this.updates];
    const [meanSoFar, squareSoFar] = [1 - 0.9 ** count, 1 - 0.999 ** count];
    this.weights.forEach(({ value, grad }, index) => {
      const [mean, square] = this.moments[index];
      for (let i = 0; i < value.length; i++) {
        mean[i] = 0.9 * mean[i] + 0.1 * scale * grad[i];
        square[i] = 0.999 * square[i] + 0.001 * (scale * grad[i]) ** 2;
        value[i] -= (rate * mean[i]) / meanSoFar / (Math.sqrt(square[i] / squareSoFar) + 1e-8);
      }
      grad.fill(0);
    });
    this.tokens = this.nats = 0;
    return loss;
  }
}

// Two copies of one student, which meet the same games in the same order.
class Race {
  constructor(data, task) {
    Object.assign(this, { task, recipe: data.recipe, step: 0, random: randomNumbers(data.seed) });
    [this.teacher, this.off, this.on] = [new Network(data.teacher), new Learner(data.student), new Learner(data.student)];
    this.games = task.train.map((game) => [this.random(), game]).sort(([a], [b]) => a - b).map(([, game]) => game);
  }

  // The teacher writes its likeliest answer, and the student learns those words.
  offPolicy(game) {
    const [{ ids }, tape] = [write(this.teacher, game.teacherPrompt, this.task), []];
    this.off.learn(read(this.off.network, game.prompt, ids, tape), tape, (logits, at) => crossEntropy(logits, ids[at]));
    return ids;
  }

  // One of the two writes, the other reads, and the student moves toward the teacher's whole distribution.
  onPolicy(game, { beta, share }) {
    const tape = [];
    let student, teacher;
    if (this.random() < share) {
      student = write(this.on.network, game.prompt, this.task, this.random, tape);
      teacher = read(this.teacher, game.teacherPrompt, student.ids);
    } else {
      teacher = write(this.teacher, game.teacherPrompt, this.task, this.random);
      student = read(this.on.network, game.prompt, teacher.ids, tape);
    }
    this.on.learn(student, tape, (logits, at) => divergence(teacher.logits[at].value, logits, beta));
    return student.ids;
  }

  // One step of both. For each: its loss, and how many of the answers that it trained on open with a wrong try.
  advance(settings) {
    const { steps, batch_size: size, learning_rate: rate } = this.recipe;
    const games = this.games.slice(this.step * size, (this.step + 1) * size);
    const train = (learner, practise) => ({
      slips: games.filter((game) => this.task.slips(game, practise(game))).length,
      loss: learner.update(rate * (1 - this.step / steps)),
    });
    const off = train(this.off, (game) => this.offPolicy(game));
    const on = train(this.on, (game) => this.onPolicy(game, settings));
    this.step++;
    return { off, on };
  }
}
