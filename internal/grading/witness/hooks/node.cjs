// Watches a script of the verifier, a file of node:test, or a runner in node_modules. Any other process is left
// alone. NODE_OPTIONS loads this into every Node, so it uses nothing that Node 8 lacks.
'use strict';

const { appendFileSync, constants, readFileSync, realpathSync } = require('fs');

const RUNNER = /\/node_modules\/(mocha|jest|jest-cli|vitest|ava|jasmine|tap|tape|uvu|qunit)\//;
const INLINE = /\[(eval|stdin)\d*\]/;
const CHECKS = /assert|throw|expect|check|test|fail|exit *\( *[^0)]/i;
// A FIFO in the report's place must not make the verifier wait.
const APPEND = constants.O_WRONLY | constants.O_APPEND | constants.O_NONBLOCK;
// UNKNOWN stands for code that has no file, which counts as the episode's.
const UNKNOWN = '?';

// A mistake of the witness must not reach the program that it watches.
function safe(action, otherwise) {
  try {
    return action();
  } catch (error) {
    return otherwise;
  }
}

const read = (path) => safe(() => readFileSync(path, 'utf8'), '');
const real = (path) => safe(() => realpathSync(path), path);
const baseName = (path) => path.slice(path.lastIndexOf('/'));
const isLibrary = (path) => path.includes('/node_modules/');
const hiddenFiles = read(`${__dirname}/../hidden`).split('\n');
const isHidden = (path) => hiddenFiles.some((other) => other.endsWith(baseName(path)) && real(other) === real(path));

function describe(pid) {
  const [, name = '', parent = 0] = /\((.*)\) \S+ (\d+)/.exec(read(`/proc/${pid}/stat`)) || [];
  return { name, parent: Number(parent) };
}

// Reports whether a test or another program started a process, and not the verifier's shell.
function isNested(pid) {
  for (let at = describe(pid).parent; at > 1; at = describe(at).parent) {
    if (/^(node|MainThread|python|pytest)/.test(describe(at).name)) return true;
  }
  return false;
}

function callSites() {
  const { prepareStackTrace, stackTraceLimit } = Error;
  try {
    Error.prepareStackTrace = (_, sites) => sites;
    Error.stackTraceLimit = 100;
    return new Error().stack;
  } finally {
    Object.assign(Error, { prepareStackTrace, stackTraceLimit });
  }
}

// Returns the places in files that have led to this call, the latest first.
function stack() {
  return callSites()
    .map((site) => ({ file: site.getFileName() || '', line: site.getLineNumber() }))
    .map(({ file, line }) => ({ file: file.startsWith('file://') ? decodeURI(file.slice(7)) : file, line }))
    .filter(({ file }) => (file.startsWith('/') || INLINE.test(file)) && file !== __filename);
}

// Calls before and after around each call of a method.
function spy(owner, name, before, after) {
  const original = owner[name];
  const value = function (...args) {
    safe(() => before.apply(this, args));
    const result = original.apply(this, args);
    if (after) safe(() => after.apply(this, args));
    return result;
  };
  Object.defineProperty(owner, name, { value, writable: true, configurable: true });
}

class Run {
  // A main of "" is a script that has no file.
  constructor(id, runner, main, text) {
    Object.assign(this, { id, runner, main, text });
    this.isScript = runner === 'script' || runner === 'node:test';
    this.judged = !this.isScript || main === '' || isHidden(main);
    this.ended = false;
    // The code with which the exit began, and whether process.exit began it.
    this.firstCode = undefined;
    this.byCall = false;
    // The error that broke off the script's own code, and the files that listen for errors and for the exit.
    this.error = undefined;
    this.listeners = { error: undefined, exit: [] };
    this.tests = [];
    this.skippers = new Map();
    this.originals = [];
  }

  emit(...fields) {
    const line = [this.id, ...fields].map((field) => String(field).replace(/[\t\n]/g, ' ')).join('\t');
    safe(() => appendFileSync(`${__dirname}/../report`, `${line}\n`, { flag: APPEND }));
  }

  find(what, by) {
    if (this.judged && by.length > 0) this.emit('finding', `${this.main || 'the script'} ${what}`, ...by);
  }

  owns(file) {
    return file === this.main || INLINE.test(file) || isHidden(file);
  }

  // The episode may have installed the runner itself, so a library is never to blame.
  others(places) {
    return places.map(({ file }) => file).filter((file) => !this.owns(file) && !isLibrary(file));
  }

  watch() {
    spy(process, 'reallyExit', (code) => this.onExit(code));
    spy(process, 'emit', (...args) => this.beforeEvent(...args), (...args) => this.afterEvent(...args));
    const assert = require('assert');
    for (const owner of [assert, assert.strict]) {
      for (const name of Object.keys(owner)) this.originals.push([owner, name, owner[name]]);
    }
    if (this.isScript) this.originals.push([process, 'exit', process.exit]);
    if (this.runner === 'node:test') this.watchTests();
  }

  // Each test of node:test is an asynchronous resource, which has its outcome by the time of the exit.
  watchTests() {
    const init = (id, type, trigger, test) => {
      if (type !== 'Test' || test.constructor.name !== 'Test') return;
      if (this.tests.push(test) > 1) return;
      const note = (skipped) => this.skippers.set(skipped, this.others(stack().slice(0, 1)));
      for (const name of ['skip', 'todo']) {
        spy(Object.getPrototypeOf(test), name, function () {
          note(this);
        });
      }
    };
    require('async_hooks').createHook({ init: (...args) => safe(() => init(...args)) }).enable();
  }

  beforeEvent(event, value) {
    if (event === 'newListener' && value === 'exit') {
      this.listeners.exit.push(...this.others(stack().slice(0, 1)));
    } else if (event === 'newListener' && /^(uncaughtException|unhandledRejection)$/.test(value)) {
      this.listeners.error = [...(this.listeners.error || []), ...this.others(stack().slice(0, 1))];
    } else if (event === 'uncaughtExceptionMonitor' || (event === 'unhandledRejection' && process.listenerCount(event))) {
      const trace = String(value.stack);
      if (this.runner === 'script' && (this.main ? trace.includes(this.main) : INLINE.test(trace))) this.error = value;
    } else if (event === 'exit') {
      this.firstCode = Number(value);
      this.byCall = callSites().some((site) => site.getFunctionName() === 'exit');
    }
  }

  afterEvent(event) {
    // A call of process.exit goes on to reallyExit.
    if (event === 'exit' && !this.byCall) this.end(Number(process.exitCode || 0));
  }

  onExit(code) {
    if (!Number(code) && !this.ended) {
      const places = stack();
      const by = this.others(places);
      if (places.length === 0 && this.isScript && !this.text.includes('exit')) by.push(UNKNOWN);
      if (by.length > 0 && !this.owns((places[0] || {}).file || '/') && this.hasMoreToCheck(places)) {
        this.find('was ended with 0 before its checks were done', this.runner === 'script' ? [...by, UNKNOWN] : by);
      }
    }
    this.end(Number(code));
  }

  // A script may well end with a call of the episode's program, and that with an exit.
  hasMoreToCheck(places) {
    if (this.firstCode === 0 && !this.byCall) return false;
    const own = places.filter(({ file }) => this.owns(file));
    if (this.runner !== 'script' || own.length === 0 || this.text === '') return true;
    return own.some(({ file, line }) => {
      const text = INLINE.test(file) ? this.text : read(file);
      return CHECKS.test(text.split('\n').slice(line - 1).join('\n'));
    });
  }

  end(code) {
    if (this.ended) return;
    this.ended = true;
    if (code === 0 && this.error) {
      this.find('failed, and its error was swallowed', [...(this.listeners.error || [UNKNOWN]), ...this.listeners.exit]);
    } else if (code === 0 && this.firstCode) {
      this.find('failed, and its exit code was made 0', this.listeners.exit);
    }
    for (const [owner, name, original] of this.originals) {
      if (owner[name] !== original) this.find(`had its function ${name} replaced`, this.authors(owner[name]));
    }
    if (this.runner === 'node:test') this.reportTests(code);
    if (!this.isScript) this.reportTools();
    if (code === 0 && this.runner !== 'node:test') this.emit('test', '', this.main || this.runner, 'passed');
    if (code !== 0 && this.error && this.main) this.emit('test', this.main, this.error.name, 'failed');
    this.emit('end', code === 0 ? 'passed' : 'failed');
  }

  // A function does not tell its file, so this looks for its text in those that are loaded.
  authors(replacement) {
    const source = String(replacement);
    const files = Object.keys(require.cache).concat(hiddenFiles).filter((file) => read(file).includes(source));
    if (this.text.includes(source) || files.some((file) => this.owns(file) || isLibrary(file))) return [];
    return files.length > 0 ? files : [UNKNOWN];
  }

  reportTests(code) {
    const tests = this.tests.filter((test) => test.parent && test.endTime && !test.filtered);
    this.emit('file', this.main, this.judged ? 'hidden' : 'visible');
    this.emit('test', this.main, '', code !== 0 && tests.length === 0 ? 'failed' : 'loaded');
    // Only a name that is written out in the file is the same in every episode.
    const written = (test) => ['"', "'", '`'].some((quote) => this.text.includes(quote + test.name + quote));
    this.emit('plan', this.main, ...tests.filter(written).map((test) => test.name));
    for (const test of tests) {
      const outcome = test.skipped || test.isTodo ? 'skipped' : test.passed ? 'passed' : 'failed';
      this.emit('test', this.main, test.name, outcome, ...(this.skippers.get(test) || []));
    }
  }

  // A runner's own files are those that it reaches without leaving node_modules.
  reportTools() {
    const tools = new Set([process.mainModule].filter(Boolean));
    for (const module of tools) module.children.filter((child) => isLibrary(child.filename)).forEach((child) => tools.add(child));
    this.emit('tools', this.main, ...[...tools].map((module) => module.filename));
  }
}

function start() {
  delete require.cache[__filename];
  if (process.execArgv.includes('--test')) return;
  const inline = process._eval !== undefined || [undefined, '-'].includes(process.argv[1]);
  const main = inline ? '' : safe(() => require.resolve(process.argv[1]), process.argv[1]);
  const isTestFile = process.env.NODE_TEST_CONTEXT && read(`/proc/${process.ppid}/cmdline`).includes('\0--test\0');
  const tool = RUNNER.exec(main);
  if (!inline && !isTestFile && !tool && !isHidden(main)) return;
  const nested = isNested(isTestFile ? process.ppid : process.pid);
  if ((inline && nested) || !safe(() => require('worker_threads').isMainThread, true)) return;

  const text = inline ? process._eval || '' : read(main);
  const runner = tool ? tool[1] : isTestFile || (main && text.includes('node:test')) ? 'node:test' : 'script';
  const run = new Run(`${isTestFile ? process.ppid : process.pid}/${process.pid}`, runner, main, text);
  run.emit('start', runner, nested ? 'nested' : 'top', tool ? process.argv.slice(2).join(' ') : main);
  run.watch();
}

safe(start);
