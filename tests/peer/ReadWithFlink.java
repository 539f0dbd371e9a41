import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.functions.util.ListCollector;
import org.apache.flink.formats.common.TimestampFormat;
import org.apache.flink.formats.json.JsonRowDataSerializationSchema;
import org.apache.flink.formats.json.JsonFormatOptions.MapNullKeyMode;
import org.apache.flink.formats.json.debezium.DebeziumJsonDeserializationSchema;
import org.apache.flink.table.data.RowData;
import org.apache.flink.table.runtime.typeutils.InternalTypeInfo;
import org.apache.flink.table.types.logical.RowType;
import org.apache.flink.table.types.logical.utils.LogicalTypeParser;
import org.apache.flink.table.types.utils.TypeConversions;

/** Reads one record's value from each line with Flink's debezium-json, and prints the changelog's rows. */
public class ReadWithFlink {
    public static void main(String[] arguments) throws Exception {
        var type = (RowType) LogicalTypeParser.parse(arguments[0], ReadWithFlink.class.getClassLoader());
        var reader = new DebeziumJsonDeserializationSchema(
                TypeConversions.fromLogicalToDataType(type), List.of(), InternalTypeInfo.of(type),
                false, false, TimestampFormat.ISO_8601);
        var writer = new JsonRowDataSerializationSchema(
                type, TimestampFormat.SQL, MapNullKeyMode.FAIL, "", true, false);
        reader.open(null);
        writer.open(null);
        var in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        var out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
        for (String line; (line = in.readLine()) != null; ) {
            List<RowData> rows = new ArrayList<>();
            reader.deserialize(line.getBytes(StandardCharsets.UTF_8), new ListCollector<>(rows));
            for (RowData row : rows) {
                out.println(row.getRowKind().shortString() + " "
                        + new String(writer.serialize(row), StandardCharsets.UTF_8));
            }
        }
    }
}
