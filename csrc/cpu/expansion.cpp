// Runs ../expansion.h on the calling thread.
#include "expansion.h"

#include "errors.h"

// `amplification` gets the largest estimate of `run_forward`, or NaN if one is.
JC_EXPORT int jc_cpu_expand_basis(const JcExpansion* call, double* amplification) {
  for (int64_t channel = 0; channel < call->channels; ++channel) {
    const jc::ChannelExpansion expansion(*call, channel);
    if (!call->table) {
      expansion.run_backward();
    } else if (const double value = expansion.run_forward();
               value > *amplification || value != value) {
      *amplification = value;
    }
  }
  for (int64_t channel = 0; !call->table && channel < call->channels; ++channel)
    jc::write_expansion_grads(*call, channel);
  return jc::kOk;
}
