import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Pattern;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.EnvironmentSettings;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.table.api.TableResult;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.hadoop.HadoopTables;

/**
 * Runs a script as Flink's SQL client would, and keeps a file of JSON with the rows of an Iceberg table.
 * Its arguments are the script, the table's folder and that file. It ends if the script's last job does.
 */
public class RunFlinkJob {
    static final Pattern STATEMENT = Pattern.compile("(?:\\s|--.*)*+((?:`[^`]*`|'[^']*'|--.*|[^;])++);");
    static final Pattern SET = Pattern.compile("SET '(.*)' = '(.*)'");

    public static void main(String[] arguments) throws Exception {
        var job = run(Files.readString(Path.of(arguments[0])));
        Thread.ofPlatform().start(() -> exitWith(job));
        var table = new HadoopTables(new org.apache.hadoop.conf.Configuration()).load(arguments[1]);
        long shown = 0;
        while (true) {
            table.refresh();
            if (table.currentSnapshot() != null && table.currentSnapshot().snapshotId() != shown) {
                shown = table.currentSnapshot().snapshotId();
                var rows = new ArrayList<Map<String, Object>>();
                try (var records = IcebergGenerics.read(table).build()) {
                    for (var record : records) {
                        var row = new LinkedHashMap<String, Object>();
                        for (var column : table.schema().columns()) {
                            row.put(column.name(), plain(record.getField(column.name())));
                        }
                        rows.add(row);
                    }
                }
                var draft = Files.write(Path.of(arguments[2] + ".new"), new ObjectMapper().writeValueAsBytes(rows));
                Files.move(draft, Path.of(arguments[2]), StandardCopyOption.ATOMIC_MOVE);
            }
            Thread.sleep(200);
        }
    }

    static TableResult run(String script) {
        var flink = TableEnvironment.create(EnvironmentSettings.inStreamingMode());
        TableResult last = null;
        for (var statement : STATEMENT.matcher(script).results().map(found -> found.group(1)).toList()) {
            var setting = SET.matcher(statement);
            if (setting.matches()) {
                flink.getConfig().set(setting.group(1), setting.group(2));
            } else {
                last = flink.executeSql(statement);
            }
        }
        return last;
    }

    static void exitWith(TableResult job) {
        try {
            job.await();
        } catch (Exception failure) {
            var cause = (Throwable) failure;
            for (; cause != null; cause = cause.getCause()) {
                System.err.println(cause);
            }
        }
        Runtime.getRuntime().halt(1);
    }

    static Object plain(Object value) {
        return switch (value) {
            case null -> null;
            case ByteBuffer bytes -> "\\x" + HexFormat.of().formatHex(bytes.array());
            case List<?> list -> list.stream().map(RunFlinkJob::plain).toList();
            default -> value.toString();
        };
    }
}
