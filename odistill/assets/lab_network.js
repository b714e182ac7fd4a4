// GPT-2, one token at a time, with its backward pass.
//
// A vector is `{ value, grad }`, two Float32Arrays. Each operation computes its value and, if it is given a `tape`,
// adds to it a function that passes the gradient back. Running the tape in reverse is backpropagation.

// Small arrays are slow to allocate one by one, so they are cut from a large one.
let [block, used] = [new ArrayBuffer(0), 0];
function zeros(size) {
  if (used + 4 * size > block.byteLength) [block, used] = [new ArrayBuffer(1 << 18), 0];
  used += 4 * size;
  return new Float32Array(block, used - 4 * size, size);
}
const vector = (size, tape) => ({ value: zeros(size), grad: tape && zeros(size) });

// These two go four numbers at a time, and every width is a multiple of four.
function dot(a, atA, b, atB, size) {
  let sum = 0;
  for (let i = atA, j = atB; i < atA + size; i += 4, j += 4) {
    sum += a[i] * b[j] + a[i + 1] * b[j + 1] + (a[i + 2] * b[j + 2] + a[i + 3] * b[j + 3]);
  }
  return sum;
}

function addScaled(to, atTo, from, atFrom, size, scale) {
  for (let i = atTo, j = atFrom; i < atTo + size; i += 4, j += 4) {
    to[i] += scale * from[j];
    to[i + 1] += scale * from[j + 1];
    to[i + 2] += scale * from[j + 2];
    to[i + 3] += scale * from[j + 3];
  }
}

function logSoftmax(logits) {
  let [top, sum] = [-Infinity, 0];
  for (let i = 0; i < logits.length; i++) top = Math.max(top, logits[i]);
  for (let i = 0; i < logits.length; i++) sum += Math.exp(logits[i] - top);
  const [logp, shift] = [new Array(logits.length), top + Math.log(sum)];
  for (let i = 0; i < logits.length; i++) logp[i] = logits[i] - shift;
  return logp;
}

function lookUp(table, row, size, tape) {
  const y = vector(size, tape);
  addScaled(y.value, 0, table.value, row * size, size, 1);
  tape?.push(() => addScaled(table.grad, row * size, y.grad, 0, size, 1));
  return y;
}

function add(a, b, tape) {
  const size = a.value.length;
  const y = vector(size, tape);
  for (const x of [a, b]) addScaled(y.value, 0, x.value, 0, size, 1);
  tape?.push(() => [a, b].forEach((x) => addScaled(x.grad, 0, y.grad, 0, size, 1)));
  return y;
}

// y += matrix · x, where most of the time goes. Two rows share each read of x; every matrix has an even number.
function addProduct(y, matrix, x) {
  const size = x.length;
  for (let row = 0, at = 0; row < y.length; row += 2, at += size) {
    let [first, second] = [0, 0];
    for (let i = 0; i < size; i += 4, at += 4) {
      const a = x[i], b = x[i + 1], c = x[i + 2], d = x[i + 3], next = at + size;
      first += matrix[at] * a + matrix[at + 1] * b + (matrix[at + 2] * c + matrix[at + 3] * d);
      second += matrix[next] * a + matrix[next + 1] * b + (matrix[next + 2] * c + matrix[next + 3] * d);
    }
    y[row] += first;
    y[row + 1] += second;
  }
}

// `weight` has a row for each output.
function linear(x, { weight, bias }, tape) {
  const size = x.value.length;
  const rows = weight.value.length / size;
  const y = vector(rows, tape);
  if (bias) y.value.set(bias.value);
  addProduct(y.value, weight.value, x.value);
  tape?.push(() => {
    if (bias) addScaled(bias.grad, 0, y.grad, 0, rows, 1);
    for (let row = 0; row < rows; row++) {
      addScaled(weight.grad, row * size, x.value, 0, size, y.grad[row]);
      addScaled(x.grad, 0, weight.value, row * size, size, y.grad[row]);
    }
  });
  return y;
}

function layerNorm(x, { weight, bias }, tape) {
  const size = x.value.length;
  let [mean, variance] = [0, 0];
  for (let i = 0; i < size; i++) mean += x.value[i] / size;
  for (let i = 0; i < size; i++) variance += (x.value[i] - mean) ** 2 / size;
  const scale = 1 / Math.sqrt(variance + 1e-5);
  const normal = (i) => (x.value[i] - mean) * scale;
  const y = vector(size, tape);
  for (let i = 0; i < size; i++) y.value[i] = normal(i) * weight.value[i] + bias.value[i];
  tape?.push(() => {
    let [shift, stretch] = [0, 0]; // the two parts of the gradient that normalising undoes
    for (let i = 0; i < size; i++) {
      shift += (y.grad[i] * weight.value[i]) / size;
      stretch += (y.grad[i] * weight.value[i] * normal(i)) / size;
    }
    for (let i = 0; i < size; i++) {
      x.grad[i] += scale * (y.grad[i] * weight.value[i] - shift - normal(i) * stretch);
      weight.grad[i] += y.grad[i] * normal(i);
      bias.grad[i] += y.grad[i];
    }
  });
  return y;
}

// x·Φ(x). JavaScript has no erf, so the normal distribution's tail is Abramowitz and Stegun's 26.2.17, good to 1e-7.
function gelu(x, tape) {
  const size = x.value.length;
  const [y, slope] = [vector(size, tape), tape && zeros(size)];
  for (let i = 0; i < size; i++) {
    const v = x.value[i];
    const density = Math.exp(-0.5 * v * v) / Math.sqrt(2 * Math.PI);
    const t = 1 / (1 + 0.2316419 * Math.abs(v));
    const tail = density * t * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))));
    const below = v < 0 ? tail : 1 - tail;
    y.value[i] = v * below;
    if (tape) slope[i] = below + v * density;
  }
  tape?.push(() => {
    for (let i = 0; i < size; i++) x.grad[i] += y.grad[i] * slope[i];
  });
  return y;
}

// The last position attends to all of `seen`, where each vector is a query, a key and a value laid end to end.
function attend(seen, heads, tape) {
  const [count, last] = [seen.length, seen.at(-1)];
  const width = last.value.length / 3;
  const [size, y] = [width / heads, vector(width, tape)];
  const scale = 1 / Math.sqrt(size);
  for (let query = 0; query < width; query += size) {
    const [key, value] = [query + width, query + 2 * width]; // where this head's parts start
    const shares = logSoftmax(seen.map((x) => scale * dot(last.value, query, x.value, key, size)));
    for (let i = 0; i < count; i++) {
      shares[i] = Math.exp(shares[i]);
      addScaled(y.value, query, seen[i].value, value, size, shares[i]);
    }
    tape?.push(() => {
      const mean = dot(y.grad, query, y.value, query, size);
      for (let i = 0; i < count; i++) {
        const slope = scale * shares[i] * (dot(y.grad, query, seen[i].value, value, size) - mean);
        addScaled(seen[i].grad, value, y.grad, query, size, shares[i]);
        addScaled(seen[i].grad, key, last.value, query, size, slope);
        addScaled(last.grad, query, seen[i].value, key, size, slope);
      }
    });
  }
  return y;
}

class Network {
  // `weights` maps PyTorch's names to float32 numbers in base 64.
  constructor({ width, layers, heads, weights }) {
    Object.assign(this, { width, heads, weights: {} });
    for (const [name, text] of Object.entries(weights)) {
      const value = new Float32Array(Uint8Array.from(atob(text), (byte) => byte.charCodeAt(0)).buffer);
      this.weights[name] = { value, grad: new Float32Array(value.length) };
    }
    const part = (name) => ({ weight: this.weights[`${name}.weight`], bias: this.weights[`${name}.bias`] });
    [this.tokens, this.positions, this.lastNorm] = ["wte", "wpe", "ln_f"].map(part);
    const parts = ["ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"];
    this.layers = Array.from({ length: layers }, (_, layer) => parts.map((name) => part(`h.${layer}.${name}`)));
  }

  // Start on a text. The function returned reads more tokens, and gives the logits of the one that follows them.
  reader(tape) {
    const cache = this.layers.map(() => []);
    return (tokens) => {
      const x = tokens.map((token) => this.readToken(token, cache, tape)).at(-1);
      return linear(layerNorm(x, this.lastNorm, tape), this.tokens, tape); // the head shares the embedding's weights
    };
  }

  readToken(token, cache, tape) {
    const position = lookUp(this.positions.weight, cache[0].length, this.width, tape);
    let x = add(lookUp(this.tokens.weight, token, this.width, tape), position, tape);
    this.layers.forEach(([firstNorm, toHeads, fromHeads, secondNorm, widen, narrow], layer) => {
      cache[layer].push(linear(layerNorm(x, firstNorm, tape), toHeads, tape));
      x = add(x, linear(attend(cache[layer], this.heads, tape), fromHeads, tape), tape);
      x = add(x, linear(gelu(linear(layerNorm(x, secondNorm, tape), widen, tape), tape), narrow, tape), tape);
    });
    return x;
  }
}
