// The simulated libhiprtc. It hands each program to compiler.py.
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <vector>

#include "protocol.h"

#define API extern "C" __attribute__((visibility("default")))

namespace {

enum Result { kSuccess, kInvalidInput = 3, kInvalidProgram, kInvalidOption, kCompilation };
constexpr int kInternalError = 11;

struct Program {
  std::string files;  // names and texts, each ended by a zero byte; the source comes first
  std::string log, code;
};

std::string drain(int fd) {
  std::string text(lseek(fd, 0, SEEK_END), '\0');
  if (pread(fd, text.data(), text.size(), 0) < 0) text.clear();
  close(fd);
  return text;
}

int compile(Program& program, std::vector<const char*> command) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  int streams[3];
  for (int i = 0; i < 3; ++i) {
    streams[i] = memfd_create("simgpu", MFD_CLOEXEC);
    posix_spawn_file_actions_adddup2(&actions, streams[i], i);
  }
  command.push_back(nullptr);
  pid_t pid;
  int status = -1;
  if (pwrite(streams[0], program.files.data(), program.files.size(), 0) > 0 &&
      !posix_spawn(&pid, command[0], &actions, 0, const_cast<char**>(command.data()), environ)) {
    TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
  }
  posix_spawn_file_actions_destroy(&actions);
  close(streams[0]);
  program.code = drain(streams[1]);
  program.log = drain(streams[2]);
  return WIFEXITED(status) && WEXITSTATUS(status) != 1 ? WEXITSTATUS(status) : kInternalError;
}

int get_size(const Program* program, std::string Program::* text, size_t* size) {
  if (!program || !size) return program ? kInvalidInput : kInvalidProgram;
  *size = (program->*text).size();
  return kSuccess;
}

int get(const Program* program, std::string Program::* text, char* into) {
  if (!program || !into) return program ? kInvalidInput : kInvalidProgram;
  (program->*text).copy(into, std::string::npos);
  return kSuccess;
}

}  // namespace

API int hiprtcVersion(int* major, int* minor) {
  if (!major || !minor) return kInvalidInput;
  *major = 9, *minor = 0;
  return kSuccess;
}

API int hiprtcCreateProgram(void** program, const char* source, const char* name, int count,
                            const char** headers, const char** names) {
  if (!program) return kInvalidProgram;
  if (!source || count < 0 || (count && !(headers && names))) return kInvalidInput;
  std::string files = std::string(name && *name ? name : "source") + '\0' + source + '\0';
  for (int i = 0; i < count; ++i) files += std::string(names[i]) + '\0' + headers[i] + '\0';
  *program = new Program{files, {}, {}};
  return kSuccess;
}

API int hiprtcCompileProgram(void* program, int count, const char** options) {
  if (!program) return kInvalidProgram;
  if (count < 0 || (count && !options)) return kInvalidInput;
  const std::string python = simgpu::option("PYTHON");
  const std::string script = simgpu::option("HOME") + "/bin/compiler.py";
  std::vector<const char*> command{python.c_str(), "-I", "-S", script.c_str()};
  command.insert(command.end(), options, options + count);
  return compile(*static_cast<Program*>(program), command);
}

API int hiprtcGetProgramLogSize(void* program, size_t* size) {
  return get_size(static_cast<Program*>(program), &Program::log, size);
}

API int hiprtcGetProgramLog(void* program, char* log) {
  return get(static_cast<Program*>(program), &Program::log, log);
}

API int hiprtcGetCodeSize(void* program, size_t* size) {
  return get_size(static_cast<Program*>(program), &Program::code, size);
}

API int hiprtcGetCode(void* program, char* code) {
  return get(static_cast<Program*>(program), &Program::code, code);
}

API int hiprtcDestroyProgram(void** program) {
  if (!program || !*program) return kInvalidProgram;
  delete static_cast<Program*>(*program);
  return kSuccess;
}

API const char* hiprtcGetErrorString(int result) {
  switch (result) {
    case kSuccess:
      return "HIPRTC_SUCCESS";
    case kInvalidInput:
      return "HIPRTC_ERROR_INVALID_INPUT";
    case kInvalidProgram:
      return "HIPRTC_ERROR_INVALID_PROGRAM";
    case kInvalidOption:
      return "HIPRTC_ERROR_INVALID_OPTION";
    case kCompilation:
      return "HIPRTC_ERROR_COMPILATION";
    default:
      return "HIPRTC_ERROR_INTERNAL_ERROR";
  }
}
