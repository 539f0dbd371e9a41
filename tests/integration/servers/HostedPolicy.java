import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** The documented limits of two hosted clusters. The start of a topic's name chooses between them. */
public class HostedPolicy implements CreateTopicPolicy {
    private static final Map<String, Long> CLOUD_MINIMUM = Map.of("segment.bytes", 50L << 20);
    private static final long CLOUD_LARGEST_BATCH = 8L << 20;
    private static final Set<String> SERVERLESS_ALLOWED =
        Set.of("cleanup.policy", "compression.type", "max.message.bytes", "retention.bytes", "retention.ms");

    @Override
    public void validate(RequestMetadata request) {
        request.configs().forEach((name, value) -> {
            boolean refused = request.topic().startsWith("serverless")
                ? !SERVERLESS_ALLOWED.contains(name)
                : CLOUD_MINIMUM.containsKey(name) && Long.parseLong(value) < CLOUD_MINIMUM.get(name)
                    || name.equals("max.message.bytes") && Long.parseLong(value) > CLOUD_LARGEST_BATCH;
            if (refused) {
                throw new PolicyViolationException("this cluster does not take " + name + "=" + value);
            }
        });
    }

    @Override
    public void configure(Map<String, ?> configs) {}

    @Override
    public void close() {}
}
