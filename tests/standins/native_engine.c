// A stand-in for Triton's `tensorrtllm` backend that has its threads and its speed, and runs no model.
//
// Like the real one, it only queues a request in `Execute`. One thread of each engine steps all of its requests
// together and sends their responses. A step takes STANDIN_STEP_US microseconds, 3,000 by default.
// STANDIN_SPINNERS gives each engine that many threads that only spin, as the real one's two MPI threads do.
//
// The next token is a letter that a hash of the whole sequence picks, so any mix-up between requests changes an answer.
// If a bias forbids that token, the next higher one that it allows is taken. The draft engine agrees four times in five.

#include <math.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef void *Error;
Error TRITONSERVER_ErrorNew(int code, const char *message);
void TRITONSERVER_ErrorDelete(Error);
Error TRITONSERVER_MessageSerializeToJson(void *message, const char **json, size_t *size);
Error TRITONSERVER_MessageDelete(void *message);
Error TRITONBACKEND_ModelInstanceModel(void *instance, void **model);
Error TRITONBACKEND_ModelName(void *model, const char **name);
Error TRITONBACKEND_ModelConfig(void *model, uint32_t version, void **message);
Error TRITONBACKEND_ModelInstanceSetState(void *instance, void *state);
Error TRITONBACKEND_ModelInstanceState(void *instance, void **state);
Error TRITONBACKEND_RequestId(void *request, const char **id);
Error TRITONBACKEND_RequestInputCount(void *request, uint32_t *count);
Error TRITONBACKEND_RequestInputByIndex(void *request, uint32_t index, void **input);
Error TRITONBACKEND_InputProperties(void *input, const char **name, int *type, const int64_t **shape, uint32_t *rank,
                                    uint64_t *bytes, uint32_t *buffers);
Error TRITONBACKEND_InputBuffer(void *input, uint32_t index, const void **data, uint64_t *bytes, int *memory,
                                int64_t *device);
Error TRITONBACKEND_RequestRelease(void *request, uint32_t flags);
Error TRITONBACKEND_ResponseFactoryNew(void **factory, void *request);
Error TRITONBACKEND_ResponseFactoryDelete(void *factory);
Error TRITONBACKEND_ResponseNewFromFactory(void **response, void *factory);
Error TRITONBACKEND_ResponseOutput(void *response, void **output, const char *name, int type, const int64_t *shape,
                                   uint32_t rank);
Error TRITONBACKEND_OutputBuffer(void *output, void **data, uint64_t bytes, int *memory, int64_t *device);
Error TRITONBACKEND_ResponseSend(void *response, uint32_t flags, Error);

enum { INT32 = 8, INTERNAL = 1, FINAL = 1, RELEASE_ALL = 1 };
enum { FIRST_LETTER = 64, LETTERS = 26 };  // in the tests' tokenizer

typedef struct Job {
  struct Job *next;
  void *request, *factory;
  const char *id;
  uint64_t hash, seed;  // of the sequence so far, and of the call if it samples
  int *drafts, *made;
  float *bias, *draft_logits;
  int draft_count, bias_width, wanted, made_count, sent;
  bool streaming, is_stop, is_stopped, is_running, is_finished;
} Job;

typedef struct {
  pthread_mutex_t lock;
  pthread_cond_t has_work;
  pthread_t *threads;
  Job *jobs;
  int thread_count, step_microseconds;
  bool is_draft, is_decoupled, is_closing;
} Engine;

static uint64_t mixed(uint64_t hash, uint64_t value) {
  hash = (hash ^ (value + 1)) * 0x9e3779b97f4a7c15u;
  return hash ^ (hash >> 29);
}

static void *copy_of(const void *data, uint64_t bytes) { return memcpy(malloc(bytes), data, bytes); }

// The real backend also copies each input, the draft logits included.
static Job *read_job(void *request) {
  Job *job = calloc(1, sizeof *job);
  job->request = request;
  TRITONBACKEND_RequestId(request, &job->id);
  TRITONBACKEND_ResponseFactoryNew(&job->factory, request);
  uint32_t count;
  TRITONBACKEND_RequestInputCount(request, &count);
  bool samples = false;
  for (uint32_t index = 0; index < count; index++) {
    void *input;
    const char *name;
    const void *data;
    uint64_t bytes;
    int memory = 0;
    int64_t device = 0;
    TRITONBACKEND_RequestInputByIndex(request, index, &input);
    TRITONBACKEND_InputProperties(input, &name, NULL, NULL, NULL, NULL, NULL);
    TRITONBACKEND_InputBuffer(input, 0, &data, &bytes, &memory, &device);
    if (!strcmp(name, "input_ids"))
      for (uint64_t i = 0; i < bytes / 4; i++) job->hash = mixed(job->hash, ((const int *)data)[i]);
    if (!strcmp(name, "draft_input_ids")) job->drafts = copy_of(data, bytes), job->draft_count = bytes / 4;
    if (!strcmp(name, "draft_logits")) job->draft_logits = copy_of(data, bytes);
    if (!strcmp(name, "embedding_bias")) job->bias = copy_of(data, bytes), job->bias_width = bytes / 4;
    if (!strcmp(name, "request_output_len")) memcpy(&job->wanted, data, 4);
    if (!strcmp(name, "seed")) memcpy(&job->seed, data, 8);
    if (!strcmp(name, "runtime_top_p")) samples = true;
    if (!strcmp(name, "streaming")) job->streaming = *(const bool *)data;
    if (!strcmp(name, "stop")) job->is_stop = *(const bool *)data;
  }
  if (!samples) job->seed = 0;
  job->made = malloc(4 * (job->wanted + 1));
  return job;
}

static void free_job(Job *job) {
  TRITONBACKEND_RequestRelease(job->request, RELEASE_ALL);
  // The real backend never deletes a stop's factory. That holds on to the model, which then cannot be unloaded.
  if (!job->is_stop) TRITONBACKEND_ResponseFactoryDelete(job->factory);
  free(job->drafts), free(job->draft_logits), free(job->bias), free(job->made), free(job);
}

static void add_output(void *response, const char *name, const int64_t *shape, int rank, const int *values, int count) {
  void *output, *data;
  int memory = 0;
  int64_t device = 0;
  TRITONBACKEND_ResponseOutput(response, &output, name, INT32, shape, rank);
  TRITONBACKEND_OutputBuffer(output, &data, 4 * count, &memory, &device);
  if (count) memcpy(data, values, 4 * count);
}

static void send_tokens(Job *job) {
  void *response;
  int count = job->made_count - job->sent;
  TRITONBACKEND_ResponseNewFromFactory(&response, job->factory);
  add_output(response, "output_ids", (int64_t[]){1, 1, count}, 3, job->made + job->sent, count);
  add_output(response, "sequence_length", (int64_t[]){1, 1}, 2, &count, 1);
  job->sent = job->made_count;
  TRITONBACKEND_ResponseSend(response, job->is_finished ? FINAL : 0, NULL);
}

static void answer_at_once(Job *job, const char *failure) {
  void *response;
  Error error = failure ? TRITONSERVER_ErrorNew(INTERNAL, failure) : NULL;
  TRITONBACKEND_ResponseNewFromFactory(&response, job->factory);
  TRITONBACKEND_ResponseSend(response, FINAL, error);
  if (error) TRITONSERVER_ErrorDelete(error);
  free_job(job);
}

// A sampled token differs from the greedy one once in twenty times.
static int next_token(const Engine *engine, Job *job) {
  uint64_t pick = job->hash, draw = mixed(job->hash, job->seed);
  if (engine->is_draft ? draw % 5 == 0 : job->seed && draw % 20 == 0) pick = draw / 20;
  int token = FIRST_LETTER + pick % LETTERS;
  for (int tried = 0; tried < job->bias_width && isinf(job->bias[token]); tried++)
    token = (token + 1) % job->bias_width;
  job->hash = mixed(job->hash, token);
  return job->made[job->made_count++] = token;
}

// A request with drafts ends after one step, with those that were accepted and one token more.
static void step(const Engine *engine, Job *job) {
  int accepted = 0, token = next_token(engine, job);
  while (accepted < job->draft_count && token == job->drafts[accepted++] && job->made_count < job->wanted)
    token = next_token(engine, job);
  job->is_finished = job->drafts || job->made_count == job->wanted;
}

static void *run(void *state) {
  Engine *engine = state;
  pthread_mutex_lock(&engine->lock);
  while (!engine->is_closing) {
    if (!engine->jobs) {
      pthread_cond_wait(&engine->has_work, &engine->lock);
      continue;
    }
    for (Job *job = engine->jobs; job; job = job->next) job->is_running = true;
    pthread_mutex_unlock(&engine->lock);
    if (engine->step_microseconds) usleep(engine->step_microseconds);
    pthread_mutex_lock(&engine->lock);
    for (Job **place = &engine->jobs, *job; (job = *place) && job->is_running;) {
      job->is_finished = job->is_stopped;
      if (!job->is_finished) step(engine, job);
      if (job->is_finished) {  // The real backend holds its lock while it sends a last response, but not the others.
        send_tokens(job);
        *place = job->next;
        free_job(job);
        continue;
      }
      if (job->streaming) {
        pthread_mutex_unlock(&engine->lock);
        send_tokens(job);
        pthread_mutex_lock(&engine->lock);
      }
      place = &job->next;
    }
  }
  pthread_mutex_unlock(&engine->lock);
  return NULL;
}

static void *spin(void *state) {
  while (!__atomic_load_n(&((Engine *)state)->is_closing, __ATOMIC_RELAXED)) continue;
  return NULL;
}

Error TRITONBACKEND_ModelInstanceInitialize(void *instance) {
  Engine *engine = calloc(1, sizeof *engine);
  void *model, *config;
  const char *name, *json, *step_time = getenv("STANDIN_STEP_US"), decoupled[] = "\"decoupled\":true";
  size_t size;
  TRITONBACKEND_ModelInstanceModel(instance, &model);
  TRITONBACKEND_ModelName(model, &name);
  TRITONBACKEND_ModelConfig(model, 1, &config);
  TRITONSERVER_MessageSerializeToJson(config, &json, &size);
  char *text = strndup(json, size);
  engine->is_decoupled = strstr(text, decoupled);
  free(text);
  TRITONSERVER_MessageDelete(config);
  engine->is_draft = strstr(name, "_draft");
  engine->step_microseconds = step_time ? atoi(step_time) : 3000;
  pthread_mutex_init(&engine->lock, NULL);
  pthread_cond_init(&engine->has_work, NULL);
  const char *spinners = getenv("STANDIN_SPINNERS");
  engine->thread_count = 1 + (spinners ? atoi(spinners) : 0);
  engine->threads = calloc(engine->thread_count, sizeof(pthread_t));
  for (int i = 0; i < engine->thread_count; i++) pthread_create(&engine->threads[i], NULL, i ? spin : run, engine);
  return TRITONBACKEND_ModelInstanceSetState(instance, engine);
}

Error TRITONBACKEND_ModelInstanceFinalize(void *instance) {
  Engine *engine;
  TRITONBACKEND_ModelInstanceState(instance, (void **)&engine);
  pthread_mutex_lock(&engine->lock);
  engine->is_closing = true;
  pthread_cond_signal(&engine->has_work);
  pthread_mutex_unlock(&engine->lock);
  for (int i = 0; i < engine->thread_count; i++) pthread_join(engine->threads[i], NULL);
  return NULL;
}

Error TRITONBACKEND_ModelInstanceExecute(void *instance, void **requests, uint32_t count) {
  Engine *engine;
  TRITONBACKEND_ModelInstanceState(instance, (void **)&engine);
  for (uint32_t index = 0; index < count; index++) {
    Job *job = read_job(requests[index]), **place = &engine->jobs;
    if (job->streaming && !engine->is_decoupled) {
      answer_at_once(job, "Streaming needs a decoupled model.");
      continue;
    }
    bool is_stop = job->is_stop;  // The engine may free any other job as soon as the lock is released.
    pthread_mutex_lock(&engine->lock);
    for (; *place; place = &(*place)->next)  // A stop that finds no request is forgotten.
      if (is_stop && !strcmp((*place)->id, job->id)) (*place)->is_stopped = true;
    if (!is_stop) *place = job;
    pthread_mutex_unlock(&engine->lock);
    if (is_stop)
      answer_at_once(job, NULL);
    else
      pthread_cond_signal(&engine->has_work);
  }
  return NULL;
}
